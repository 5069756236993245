//go:build !linux

package doctor

import "syscall"

func ephemeralKind(*syscall.Statfs_t) string { return "" }

func clockSynced() (synced, known bool) { return false, false }
