<?xml version="1.0" encoding="UTF-8"?>
<!-- Takes every artifact from Debian's packages, and keeps them out of ~/.m2. -->
<settings xmlns="http://maven.apache.org/SETTINGS/1.0.0">
  <localRepository>target/repository</localRepository>
  <mirrors>
    <mirror>
      <id>debian</id>
      <mirrorOf>*</mirrorOf>
      <url>file:///usr/share/maven-repo</url>
    </mirror>
  </mirrors>
</settings>
