package spool

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/tollbook/tollbook/schemas"
)

const (
	streamSuffix  = ".stream"
	segmentSuffix = ".seg"
	tempName      = "next.tmp"
	markName      = "synced"
)

func streamDir(root, id string) string { return filepath.Join(root, id+streamSuffix) }

func segmentPath(dir string, number uint64) string {
	return filepath.Join(dir, fmt.Sprintf("%010d%s", number, segmentSuffix))
}

// listStreams returns the ids of the streams in root. Other files are not ours.
func listStreams(root string) ([]string, error) {
	entries, err := os.ReadDir(root)
	var ids []string
	for _, e := range entries {
		if id, ok := strings.CutSuffix(e.Name(), streamSuffix); ok && e.IsDir() && schemas.ValidStreamID(id) {
			ids = append(ids, id)
		}
	}
	return ids, err
}

// listSegments returns the numbers of a stream's segments, in order.
func listSegments(dir string) ([]uint64, error) {
	entries, err := os.ReadDir(dir)
	var numbers []uint64
	for _, e := range entries {
		n, err := strconv.ParseUint(strings.TrimSuffix(e.Name(), segmentSuffix), 10, 63)
		if err == nil && filepath.Join(dir, e.Name()) == segmentPath(dir, n) {
			numbers = append(numbers, n)
		}
	}
	slices.Sort(numbers)
	return numbers, err
}

// createSegment makes a segment that starts with content and has preallocation bytes of disk reserved. If
// durable is set, a power cut leaves either the whole segment or none of it.
func createSegment(dir string, number uint64, content []byte, preallocation int64, durable bool) (_ *os.File, err error) {
	temp, path := filepath.Join(dir, tempName), segmentPath(dir, number)
	f, err := os.OpenFile(temp, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, f.Close(), removeFile(temp), removeFile(path))
		}
	}()
	if preallocation > 0 {
		if err := preallocate(f, preallocation); err != nil {
			return nil, err
		}
	}
	if _, err := f.WriteAt(content, 0); err != nil {
		return nil, err
	}
	if !durable {
		return f, os.Rename(temp, path)
	}
	if err := f.Sync(); err != nil {
		return nil, err
	}
	if err := os.Rename(temp, path); err != nil {
		return nil, err
	}
	return f, syncDir(dir)
}

func writeZeros(f *os.File, size int64) error {
	_, err := f.WriteAt(make([]byte, size), 0)
	return err
}

func syncDir(dir string) error {
	f, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}

// trimSegment gives back a segment's unused space, and syncs what is left.
func trimSegment(path string, size int64) error {
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	return errors.Join(f.Truncate(size), f.Sync(), f.Close())
}

func removeFile(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
