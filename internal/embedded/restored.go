package embedded

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"
)

// restoredFile is left by a restore, for the first server that opens the directory.
const restoredFile = "restored"

// restored is the content of restoredFile.
type restored struct {
	Backup string    `json:"backup"`
	Time   time.Time `json:"time"`
}

func markRestored(dir, archive string) error {
	text, err := json.Marshal(restored{filepath.Base(archive), time.Now()})
	if err != nil {
		return err
	}
	return replaceFile(filepath.Join(dir, restoredFile), text)
}

// TakeRestore calls record if dir has been filled by [Restore], until one call has
// succeeded. After a crash, record may be called again with the same arguments.
func TakeRestore(dir string, record func(backup string, at time.Time) error) error {
	path := filepath.Join(dir, restoredFile)
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	var r restored
	if err == nil {
		err = json.Unmarshal(text, &r)
	}
	if err == nil {
		err = record(r.Backup, r.Time)
	}
	if err != nil {
		return fmt.Errorf("recording the restore that %s notes: %w", path, err)
	}
	return os.Remove(path)
}
