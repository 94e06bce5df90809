package outboard

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

// replaceFile gives a path what fill writes, whole or not at all. A file keeps its mode and owner,
// a symbolic link stays, and a FIFO or a device is written to.
func replaceFile(path string, fill func(*os.File) error) error {
	old, err := os.Stat(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	isStream := old != nil && !old.Mode().IsRegular()
	if old != nil && (!isStream || old.IsDir()) {
		// A rename would ignore the file's write protection.
		probe, err := os.OpenFile(path, os.O_WRONLY, 0)
		if errors.Is(err, fs.ErrPermission) || old.IsDir() {
			return err
		}
		probe.Close()
	}
	parent := os.TempDir()
	if !isStream {
		if path, err = followLinks(path); err != nil {
			return err
		}
		parent = filepath.Dir(path)
	}
	// In a private folder, so that a new file has the usual mode and an old one's content is hidden.
	folder, err := os.MkdirTemp(parent, ".outboard-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(folder)
	partial, err := os.Create(filepath.Join(folder, "partial"))
	if err != nil {
		return err
	}
	defer partial.Close()
	if err := fill(partial); err != nil {
		return err
	}
	if isStream {
		return copyInto(path, partial)
	}
	if old != nil {
		mode := old.Mode().Perm()
		if !copyOwner(old, partial) { // Another group gets only what everyone had.
			mode = mode&0o707 | mode&0o7<<3
		}
		_ = partial.Chmod(mode) // Some file systems have no modes.
	}
	if err := partial.Sync(); err != nil {
		return err
	}
	if err := partial.Close(); err != nil {
		return err
	}
	return os.Rename(partial.Name(), path)
}

// followLinks is like filepath.EvalSymlinks, but the file at the end need not exist.
func followLinks(path string) (string, error) {
	for {
		folder, name := filepath.Split(path)
		folder, err := filepath.EvalSymlinks(folder + ".")
		if err != nil {
			return "", err
		}
		if path, err = os.Readlink(filepath.Join(folder, name)); err != nil {
			return filepath.Join(folder, name), nil
		}
		if !filepath.IsAbs(path) {
			path = folder + string(filepath.Separator) + path
		}
	}
}

func copyInto(path string, content *os.File) error {
	if _, err := content.Seek(0, io.SeekStart); err != nil {
		return err
	}
	stream, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer stream.Close()
	_, err = io.Copy(stream, content)
	return err
}
