package outboard;

import java.io.IOException;
import java.nio.channels.FileChannel;
import java.nio.file.AccessDeniedException;
import java.nio.file.FileSystemException;
import java.nio.file.Files;
import java.nio.file.NoSuchFileException;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import java.nio.file.StandardOpenOption;
import java.nio.file.attribute.BasicFileAttributes;
import java.nio.file.attribute.PosixFileAttributeView;
import java.nio.file.attribute.PosixFileAttributes;
import java.nio.file.attribute.PosixFilePermissions;
import java.util.List;
import java.util.Locale;
import java.util.stream.Collectors;

/** Writes the user's files. */
final class Outputs {
  private Outputs() {}

  interface Filler {
    void fill(Path partial) throws IOException;
  }

  /**
   * The suffix of a path, without its dot, which must be one of the formats. If the name promises
   * no format, as /dev/stdout does not, it is the first of them.
   */
  static String format(Path path, String what, List<String> formats) {
    String name = String.valueOf(path.getFileName()).toLowerCase(Locale.ROOT);
    String suffix = name.lastIndexOf('.') > 0 ? name.substring(name.lastIndexOf('.')) : ".";
    if (formats.contains(suffix.substring(1))) {
      return suffix.substring(1);
    }
    if (List.of(Connection.FILE_NAMES.getFormats().split(" ")).contains(suffix)) {
      var endings = formats.stream().filter(each -> !each.isEmpty()).map(each -> "." + each);
      throw OutboardException.invalid(
          "cannot write %s to %s, which is the name of a %s file; end the name in %s"
              .formatted(what, path, suffix, endings.collect(Collectors.joining(" or "))));
    }
    return formats.get(0);
  }

  /**
   * Gives a path what the filler writes, whole or not at all. A file keeps its mode and owner, a
   * symbolic link stays, and a FIFO or a device is written to.
   */
  static void replace(Path path, Filler filler) throws IOException {
    BasicFileAttributes old = attributes(path);
    if (old != null && !Files.isWritable(path)) { // A rename would ignore its write protection.
      throw new AccessDeniedException(path.toString());
    }
    if (old != null && old.isDirectory()) {
      throw new FileSystemException(path.toString(), null, "Is a directory");
    }
    boolean isStream = old != null && !old.isRegularFile();
    Path target = path.toAbsolutePath();
    while (!isStream && Files.isSymbolicLink(target)) {
      target = target.resolveSibling(Files.readSymbolicLink(target));
    }
    // In a private folder, so that a new file has the usual mode and an old one's content is
    // hidden.
    Path folder =
        isStream
            ? Files.createTempDirectory("outboard-")
            : Files.createTempDirectory(target.getParent(), ".outboard-");
    Path partial = folder.resolve("partial");
    try {
      filler.fill(partial);
      if (isStream) {
        try (var stream = Files.newOutputStream(path, StandardOpenOption.WRITE)) {
          Files.copy(partial, stream);
        }
        return;
      }
      try (var file = FileChannel.open(partial, StandardOpenOption.WRITE)) {
        file.force(true);
      }
      if (old != null) {
        copyPermissions(target, partial);
      }
      Files.move(partial, target, StandardCopyOption.ATOMIC_MOVE);
    } finally {
      Files.deleteIfExists(partial);
      Files.delete(folder);
    }
  }

  private static BasicFileAttributes attributes(Path path) throws IOException {
    try {
      return Files.readAttributes(path, BasicFileAttributes.class);
    } catch (NoSuchFileException e) {
      return null;
    }
  }

  private static void copyPermissions(Path from, Path to) throws IOException {
    var view = Files.getFileAttributeView(to, PosixFileAttributeView.class);
    if (view == null) {
      return;
    }
    var old = Files.readAttributes(from, PosixFileAttributes.class);
    try {
      view.setGroup(old.group());
      view.setOwner(old.owner());
    } catch (FileSystemException e) {
      // Only root may give a file away.
    }
    String mode = PosixFilePermissions.toString(old.permissions());
    if (!view.readAttributes().group().equals(old.group())) { // It gets only what everyone had.
      mode = mode.substring(0, 3) + mode.substring(6).repeat(2);
    }
    try {
      view.setPermissions(PosixFilePermissions.fromString(mode));
    } catch (FileSystemException e) {
      // Some file systems have no modes.
    }
  }
}
