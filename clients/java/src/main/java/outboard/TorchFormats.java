package outboard;

import static java.nio.charset.StandardCharsets.ISO_8859_1;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.zip.ZipFile;

/** The format that the name of a PyTorch output asks for. No file of another one is replaced. */
final class TorchFormats {
  // The member by which an archive's format is known. A bundle may hold the others.
  private static final List<Map.Entry<String, String>> MEMBERS =
      List.of(
          Map.entry("outboard.json", "bundle"),
          Map.entry("archive_format", "pt2"),
          Map.entry("constants.pkl", "pt"),
          Map.entry("data.pkl", "torch.save"));

  private TorchFormats() {}

  /** One of the writable formats: the first, for a name with no known suffix. */
  static String choose(Path path, String what, List<String> writable) {
    var suffixes = new ArrayList<>(writable);
    if (writable.contains("pt")) {
      suffixes.add("pth");
    }
    return refusingOthers(path, Outputs.format(path, what, suffixes).replace("pth", "pt"));
  }

  /** It is a safetensors file, under any of the names that PyTorch's users give a checkpoint. */
  static void checkCheckpointName(Path path) {
    Outputs.format(path, "a checkpoint", List.of("safetensors", "ckpt", "pt", "pth"));
    refusingOthers(path, "safetensors");
  }

  private static String refusingOthers(Path path, String wanted) {
    String existing = Files.isRegularFile(path) ? formatOf(path) : "";
    if (!existing.isEmpty() && !existing.equals(wanted)) {
      throw OutboardException.invalid(
          "%s is a %s file, and would be replaced by a %s file; choose another name, or remove it first"
              .formatted(path, existing, wanted));
    }
    return wanted;
  }

  private static String formatOf(Path path) {
    try (var file = Files.newInputStream(path)) {
      var head = new String(file.readNBytes(10), ISO_8859_1);
      if (head.startsWith("\0{\"", 7)) { // The end of a header's length, then its JSON.
        return "safetensors";
      }
      if (head.startsWith("PK")) {
        return archiveFormat(path);
      }
      // The IR version, then any later field of a model.
      return head.matches("(?s)\\x08[\\x03-\\x3f][\\x12\\x1a\\x22\\x28\\x32\\x3a\\x42].*")
          ? "onnx"
          : "";
    } catch (IOException e) {
      return ""; // Writing reports what matters.
    }
  }

  private static String archiveFormat(Path path) throws IOException {
    try (var zip = new ZipFile(path.toFile(), ISO_8859_1)) {
      var names = zip.stream().map(entry -> entry.getName().replaceFirst(".*/", "")).toList();
      for (var member : MEMBERS) {
        if (names.contains(member.getKey())) {
          return member.getValue();
        }
      }
      return names.stream().anyMatch(n -> n.toLowerCase(Locale.ROOT).endsWith(".onnx"))
          ? "onnx"
          : "";
    }
  }
}
