package node

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/gofrs/flock"
	"github.com/google/renameio/v2"
)

// Names inside a node's directory.
const (
	spoolDir     = "spool"
	countersFile = "counters"
	stateDir     = "node" // holds the files below, none of which needs a backup
	lockFile     = "lock"
	cacheFile    = "snapshot"
	streamFile   = "stream"
	clockFile    = "clock"
	peersFile    = "allocators"
	switchesFile = "switches"
	givenPrefix  = "switch-" // and its time: a switch that the node has yet to pick up
	awaitedFile  = "awaited" // a restored copy would let its requests be amended again
	issuersDir   = "issuers" // their public keys
	standbyName  = "standby"
	tempDir      = "tmp"
)

// stateFolder is the path of a node's stateDir.
type stateFolder string

func (s stateFolder) path(name string) string { return filepath.Join(string(s), name) }

// lock keeps other nodes out of the folder, and deletes the temporary files that a crash left.
func (s stateFolder) lock() (*flock.Flock, error) {
	dir := string(s)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, fmt.Errorf("creating the node's directory: %w", err)
	}
	lock := flock.New(s.path(lockFile))
	if locked, err := lock.TryLock(); err != nil {
		return nil, fmt.Errorf("locking %s: %w", dir, err)
	} else if !locked {
		return nil, fmt.Errorf("%s is in use; stop the node that has it, or give each its own directory", filepath.Dir(dir))
	}
	temp := s.path(tempDir)
	if err := errors.Join(os.RemoveAll(temp), os.Mkdir(temp, 0o700)); err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return lock, nil
}

// create starts a file that will replace the one at path in one step.
func (s stateFolder) create(path string) (*renameio.PendingFile, error) {
	return renameio.NewPendingFile(path, renameio.WithTempDir(s.path(tempDir)), renameio.WithStaticPermissions(0o600))
}

// remove deletes a file so that a power cut cannot bring it back.
func (s stateFolder) remove(name string) error {
	dir, err := os.Open(string(s))
	if err != nil {
		return err
	}
	return errors.Join(os.Remove(s.path(name)), dir.Sync(), dir.Close())
}

// writeNote saves a note, which is a small JSON file. A node can start without its notes, so a failure is ignored.
func (s stateFolder) writeNote(name string, note any) {
	text, _ := json.Marshal(note) // strings and integers cannot fail
	_ = renameio.WriteFile(s.path(name), text, 0o600, renameio.WithTempDir(s.path(tempDir)))
}

// readNote reports whether the note could be read.
func (s stateFolder) readNote(name string, note any) bool {
	text, err := os.ReadFile(s.path(name))
	return err == nil && json.Unmarshal(text, note) == nil
}
