//go:build !unix

package outboard

import "os"

func copyOwner(os.FileInfo, *os.File) bool { return true }
