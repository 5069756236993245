package doctor

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// ephemeralKind names a file system that does not outlive its machine or its container.
func ephemeralKind(volume *syscall.Statfs_t) string {
	switch uint32(volume.Type) {
	case unix.TMPFS_MAGIC, unix.RAMFS_MAGIC:
		return "a file system in memory"
	case unix.OVERLAYFS_SUPER_MAGIC:
		return "a container's own layer"
	}
	return ""
}

func clockSynced() (synced, known bool) {
	state, err := unix.Adjtimex(new(unix.Timex)) // with no mode set it only reads
	return err == nil && state != unix.TIME_ERROR, err == nil
}
