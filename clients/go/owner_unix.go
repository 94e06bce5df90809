//go:build unix

package outboard

import (
	"os"
	"syscall"
)

// copyOwner does as much as this user may, and reports whether the group was kept.
func copyOwner(old os.FileInfo, file *os.File) bool {
	owner := old.Sys().(*syscall.Stat_t)
	kept := file.Chown(-1, int(owner.Gid)) == nil
	_ = file.Chown(int(owner.Uid), -1)
	return kept
}
