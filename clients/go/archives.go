package outboard

// Folders travel as zip archives.

import (
	"archive/zip"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	pb "outboard/pb/v1"
)

// packed returns one file to send: the caller's own, or an archive that remove deletes.
func packed(
	ctx context.Context, path string, list func(string) (members, error),
) (_ string, remove func(), err error) {
	files, err := list(path)
	if err != nil || len(files) == 1 && !isFolder(path) {
		return path, func() {}, err
	}
	archive, err := os.CreateTemp("", "outboard-*.zip")
	if err != nil {
		return "", nil, err
	}
	remove = func() { os.Remove(archive.Name()) }
	err = writeZip(ctx, archive, files)
	if closing := archive.Close(); err == nil {
		err = closing
	}
	if err != nil {
		remove()
	}
	return archive.Name(), remove, err
}

// writeZip records no times, so that the same files make the same bytes.
func writeZip(ctx context.Context, into io.Writer, files members) error {
	archive := zip.NewWriter(into)
	for _, name := range sortedKeys(files) {
		// Weights and pictures do not shrink.
		member, err := archive.CreateHeader(&zip.FileHeader{Name: name, Method: zip.Store})
		if err == nil {
			err = copyFile(ctx, member, files[name])
		}
		if err != nil {
			return err
		}
	}
	return archive.Close()
}

// copyFile stops soon after the context ends.
func copyFile(ctx context.Context, into io.Writer, path string) error {
	file, _, err := openRegular(path)
	if err != nil {
		return err
	}
	defer file.Close()
	for err == nil {
		if err = interruption(ctx); err == nil {
			_, err = io.CopyN(into, file, int64(chunkBytes))
		}
	}
	if err == io.EOF {
		return nil
	}
	return err
}

// saveArchive writes the archive that a call makes: as it is to a .zip, or else as a new folder.
func (l *Lease) saveArchive(ctx context.Context, path string, call func() (*pb.File, error)) error {
	download := func(path string) error {
		archive, err := call()
		if err != nil {
			return err
		}
		return l.Save(ctx, archive, path)
	}
	if !isFolder(path) {
		if format, err := formatOf(path, "an archive", "", "zip"); err != nil {
			return err
		} else if format == "zip" {
			return download(path)
		}
	}
	if entries, err := os.ReadDir(path); len(entries) > 0 {
		return &fs.PathError{Op: "save", Path: path, Err: fs.ErrExist}
	} else if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	path, err := followLinks(filepath.Clean(path))
	if err != nil {
		return err
	}
	scratch, err := os.MkdirTemp(filepath.Dir(path), ".outboard-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	archive, folder := filepath.Join(scratch, "archive"), filepath.Join(scratch, "folder")
	if err := download(archive); err != nil {
		return err
	}
	if err := unzip(archive, folder); err != nil {
		return err
	}
	os.Remove(path) // An empty folder, which Rename would not replace.
	return os.Rename(folder, path)
}

func unzip(path, folder string) error {
	archive, err := zip.OpenReader(path)
	if err != nil {
		return err
	}
	defer archive.Close()
	// As a file system, an archive has no name that leads out of it.
	return fs.WalkDir(archive, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		target := filepath.Join(folder, filepath.FromSlash(name))
		if entry.IsDir() {
			return os.Mkdir(target, 0o777)
		}
		member, err := archive.Open(name)
		if err != nil {
			return err
		}
		defer member.Close()
		return replaceFile(target, func(file *os.File) error {
			_, err := io.Copy(file, member)
			return err
		})
	})
}
