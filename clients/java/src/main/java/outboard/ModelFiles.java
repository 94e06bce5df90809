package outboard;

import static outboard.Connection.FILE_NAMES;

import java.io.IOException;
import java.nio.file.FileVisitOption;
import java.nio.file.FileVisitResult;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.SimpleFileVisitor;
import java.nio.file.attribute.BasicFileAttributes;
import java.util.Locale;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.TreeMap;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import outboard.v1.PublishRequest;

/** Finds the files that belong to a model, and gives them by their paths within it. */
final class ModelFiles {
  private ModelFiles() {}

  /** Any other text is a path. */
  static boolean isHubName(String source) {
    return source.startsWith("hf:");
  }

  /** Notes the files that a model came from, of which any may be null. */
  static <M extends LoadedModel> M loadedFrom(M model, Path... paths) {
    model.source =
        Stream.of(paths)
            .filter(Objects::nonNull)
            .map(path -> name(path.toAbsolutePath().normalize()))
            .collect(Collectors.joining(", "));
    return model;
  }

  static Map<String, Path> toLoad(Path path) throws IOException {
    if (Files.isDirectory(path)) {
      Map<String, Path> files = visible(snapshot(path));
      if (isPretrained(files)) { // Which may hold the same weights in several other formats.
        files.keySet().removeIf(name -> !endsIn(name, FILE_NAMES.getPretrained()));
        // Its own are at most one folder deep, and not among a trainer's checkpoints.
        files.keySet().removeIf(name -> name.matches("checkpoint-\\d+/.*|.*/.*/.*"));
      }
      return files;
    }
    Map<String, Path> files = new TreeMap<>(Map.of(name(path), path));
    if (endsIn(name(path), ".onnx")) {
      addBeside(files, path, ".onnx", FILE_NAMES.getOnnxData().split(" "));
    }
    return files;
  }

  /** Those that a models folder would count as the model's own. */
  static void addTo(PublishRequest.Builder request, Path given, Spill uploads) throws IOException {
    Path path = given.toAbsolutePath().normalize();
    path = name(path).equals("saved_model.pb") ? path.getParent() : path;
    if (request.getSource().isEmpty()) {
      request.setSource(name(path));
    }
    Map<String, Path> files = toLoad(path);
    String suffix = Files.isDirectory(path) ? "" : addCompanions(files, path);
    for (var file : files.entrySet()) {
      request.putFiles("model/" + file.getKey(), uploads.addFile(file.getValue(), false));
    }
    Path settings = beside(path, suffix, ".toml");
    if (Files.isRegularFile(settings)) {
      request.putFiles("model.toml", uploads.addFile(settings, false));
    }
  }

  /** All that is in a folder, through links, but for names that begin with a dot. */
  static Map<String, Path> visible(Path folder) throws IOException {
    Map<String, Path> files = new TreeMap<>();
    var visitor =
        new SimpleFileVisitor<Path>() {
          @Override
          public FileVisitResult preVisitDirectory(Path each, BasicFileAttributes attributes) {
            boolean hidden = !each.equals(folder) && name(each).startsWith(".");
            return hidden ? FileVisitResult.SKIP_SUBTREE : FileVisitResult.CONTINUE;
          }

          @Override
          public FileVisitResult visitFile(Path each, BasicFileAttributes attributes) {
            if (!name(each).startsWith(".") && !attributes.isOther()) {
              String separator = folder.getFileSystem().getSeparator();
              files.put(folder.relativize(each).toString().replace(separator, "/"), each);
            }
            return FileVisitResult.CONTINUE;
          }
        };
    Files.walkFileTree(folder, Set.of(FileVisitOption.FOLLOW_LINKS), Integer.MAX_VALUE, visitor);
    return files;
  }

  /** For a model's folder in the hub's cache, the one that has its files. */
  private static Path snapshot(Path folder) throws IOException {
    Path reference = folder.resolve("refs").resolve("main");
    return Files.isRegularFile(reference)
        ? folder.resolve("snapshots").resolve(Files.readString(reference).strip())
        : folder;
  }

  private static boolean isPretrained(Map<String, Path> files) {
    return (files.containsKey("config.json") || files.containsKey("modules.json"))
        && files.keySet().stream().anyMatch(name -> endsIn(name, ".safetensors"));
  }

  /** Returns the model's suffix. */
  private static String addCompanions(Map<String, Path> files, Path model) {
    for (String item : FILE_NAMES.getCompanions().split(" ")) {
      String[] parts = item.split(":", -1);
      if (endsIn(name(model), parts[0])) {
        addBeside(files, model, parts[0], parts[1].isEmpty() ? new String[0] : parts[1].split(","));
        return parts[0];
      }
    }
    return "";
  }

  private static void addBeside(Map<String, Path> files, Path model, String own, String[] others) {
    Stream.of(others)
        .map(other -> beside(model, own, other))
        .filter(Files::isRegularFile)
        .forEach(each -> files.put(name(each), each));
  }

  private static Path beside(Path model, String own, String other) {
    String name = name(model);
    return model.resolveSibling(name.substring(0, name.length() - own.length()) + other);
  }

  private static boolean endsIn(String name, String suffixes) {
    return Stream.of(suffixes.split(" ")).anyMatch(name.toLowerCase(Locale.ROOT)::endsWith);
  }

  private static String name(Path path) {
    return String.valueOf(path.getFileName());
  }
}
