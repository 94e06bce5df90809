package outboard

// The format that the name of a PyTorch output asks for. No file of another one is replaced.

import (
	"archive/zip"
	"encoding/hex"
	"io"
	"path"
	"regexp"
)

// onnxOpening matches, in hexadecimal, the IR version and then any later field of a model.
var onnxOpening = regexp.MustCompile(`^08(0[3-9a-f]|[1-3].)(12|1a|22|28|32|3a|42)`)

// archiveFormats has the member by which each is known. A bundle may hold the others.
var archiveFormats = []struct{ member, format string }{
	{"outboard.json", "bundle"}, {"archive_format", "pt2"}, {"constants.pkl", "pt"}, {"data.pkl", "torch.save"},
}

// torchFormat returns one of the writable formats: the first, for a name with no known suffix.
func torchFormat(output, what string, writable ...string) (string, error) {
	var suffixes []string
	for _, format := range writable {
		if suffixes = append(suffixes, format); format == "pt" {
			suffixes = append(suffixes, "pth")
		}
	}
	format, err := formatOf(output, what, suffixes...)
	if err != nil {
		return "", err
	}
	if format == "pth" {
		format = "pt"
	}
	return format, refuseOtherFormat(output, format)
}

// checkCheckpointName takes any of the names that PyTorch's users give a checkpoint.
func checkCheckpointName(output string) error {
	if _, err := formatOf(output, "a checkpoint", "safetensors", "ckpt", "pt", "pth"); err != nil {
		return err
	}
	return refuseOtherFormat(output, "safetensors")
}

func refuseOtherFormat(output, wanted string) error {
	if existing := formatIn(output); existing != "" && existing != wanted {
		return invalid("%s is a %s file, and would be replaced by a %s file; "+
			"choose another name, or remove it first", output, existing, wanted)
	}
	return nil
}

// formatIn is empty for a file that is unknown or unreadable. Writing reports what matters.
func formatIn(output string) string {
	file, size, err := openRegular(output)
	if err != nil {
		return ""
	}
	defer file.Close()
	head := make([]byte, 10)
	_, _ = io.ReadFull(file, head)
	if string(head[7:]) == "\x00{\"" { // The end of a header's length, then its JSON.
		return "safetensors"
	}
	if onnxOpening.MatchString(hex.EncodeToString(head)) {
		return "onnx"
	}
	archive, err := zip.NewReader(file, size)
	if err != nil {
		return ""
	}
	names, otherwise := map[string]bool{}, ""
	for _, member := range archive.File {
		if names[path.Base(member.Name)] = true; endsIn(member.Name, ".onnx") {
			otherwise = "onnx"
		}
	}
	for _, known := range archiveFormats {
		if names[known.member] {
			return known.format
		}
	}
	return otherwise
}
