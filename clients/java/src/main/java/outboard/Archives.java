package outboard;

import java.io.BufferedOutputStream;
import java.io.IOException;
import java.nio.file.DirectoryNotEmptyException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import java.time.LocalDateTime;
import java.util.Comparator;
import java.util.List;
import java.util.Map;
import java.util.function.Supplier;
import java.util.zip.Deflater;
import java.util.zip.ZipEntry;
import java.util.zip.ZipFile;
import java.util.zip.ZipOutputStream;
import outboard.v1.File;

/** Folders travel as zip archives. */
final class Archives {
  // A constant, so that the same files make the same bytes.
  private static final LocalDateTime TIME = LocalDateTime.of(2000, 1, 1, 0, 0);

  private Archives() {}

  /** One file to send: the caller's own, or a temporary archive. */
  record Packed(Path path, boolean temporary) implements AutoCloseable {
    @Override
    public void close() throws IOException {
      if (temporary) {
        Files.delete(path);
      }
    }
  }

  static Packed of(Path path) throws IOException {
    return Files.isDirectory(path) ? zip(ModelFiles.visible(path)) : new Packed(path, false);
  }

  static Packed ofModel(Path path) throws IOException {
    Map<String, Path> files = ModelFiles.toLoad(path);
    return Files.isDirectory(path) || files.size() > 1 ? zip(files) : new Packed(path, false);
  }

  /** Writes an archive that a call makes: as it is to a .zip, or else as a new folder. */
  static void save(Lease lease, Supplier<File> call, Path path) throws IOException {
    if (!Files.isDirectory(path)
        && !Outputs.format(path, "an archive", List.of("", "zip")).isEmpty()) {
      lease.save(call.get(), path);
      return;
    }
    if (Files.exists(path)) {
      try (var members = Files.list(path)) {
        if (members.findAny().isPresent()) {
          throw new DirectoryNotEmptyException(path.toString());
        }
      }
    }
    Path scratch = Files.createTempDirectory(path.toAbsolutePath().getParent(), ".outboard-");
    try {
      Path archive = scratch.resolve("archive");
      lease.save(call.get(), archive);
      Path folder = Files.createDirectory(scratch.resolve("folder"));
      unzip(archive, folder);
      Files.move(folder, path, StandardCopyOption.ATOMIC_MOVE);
    } finally {
      try (var all = Files.walk(scratch)) {
        for (Path each : all.sorted(Comparator.reverseOrder()).toList()) {
          Files.delete(each);
        }
      }
    }
  }

  private static Packed zip(Map<String, Path> files) throws IOException {
    var packed = new Packed(Files.createTempFile("outboard-", ".zip"), true);
    try (var zip =
        new ZipOutputStream(new BufferedOutputStream(Files.newOutputStream(packed.path)))) {
      zip.setLevel(Deflater.NO_COMPRESSION); // Weights and pictures do not shrink.
      for (var file : files.entrySet()) {
        var entry = new ZipEntry(file.getKey());
        entry.setTimeLocal(TIME);
        zip.putNextEntry(entry);
        Files.copy(file.getValue(), zip);
      }
    } catch (IOException | RuntimeException e) {
      packed.close();
      throw e;
    }
    return packed;
  }

  private static void unzip(Path archive, Path folder) throws IOException {
    try (var zip = new ZipFile(archive.toFile())) {
      for (ZipEntry entry : zip.stream().filter(each -> !each.isDirectory()).toList()) {
        Path target = folder.resolve(entry.getName()).normalize();
        if (!target.startsWith(folder.normalize())) {
          throw new IOException("the archive's member " + entry.getName() + " is outside it");
        }
        Files.createDirectories(target.getParent());
        Files.copy(zip.getInputStream(entry), target);
      }
    }
  }
}
