package spool

import (
	"os"
	"path/filepath"

	"github.com/segmentio/encoding/json"

	"github.com/tollbook/tollbook/schemas"
)

// Two files beside a stream's segments tell recovery what the segments cannot.
const (
	// bootName holds the boot that the stream is written in, for as long as every answered request has a record.
	// If recovery runs in that boot, only the process died, and what it had not synced is still there.
	bootName = "boot"
	// countsName holds the counts of refusals that wait for a seal.
	countsName = "counts"
)

// Crash is what recovery knows of a stream that had no final seal.
type Crash struct {
	// EndUS is the last time that the stream is known to have been running.
	EndUS int64
	// Lost lists the runs of records that were written and cannot be read.
	Lost []Loss
	// TailUnknown says that more requests may have been answered after the last record, as when power failed.
	TailUnknown bool
}

// Loss is a run of records, none of which is later than BeforeUS.
type Loss struct {
	Records  uint64
	BeforeUS int64
}

func (l *Log) writeBootID() error {
	if l.spool.Boot == "" {
		return nil
	}
	return os.WriteFile(filepath.Join(l.dir, bootName), []byte(l.spool.Boot), 0o600)
}

// MarkIncomplete notes that some request was served without a record, so that recovery will not declare the
// stream intact.
func (l *Log) MarkIncomplete() {
	l.incomplete.Do(func() { _ = removeFile(filepath.Join(l.dir, bootName)) }) // removing needs no room on the disk
}

func (l *Log) writtenInThisBoot() bool {
	boot, err := os.ReadFile(filepath.Join(l.dir, bootName))
	return err == nil && l.spool.Boot != "" && string(boot) == l.spool.Boot
}

type savedCounts struct {
	// Sealed is the Counted field of the stream's last seal when these counts were saved. If recovery finds
	// another value, a later seal already carries them.
	Sealed uint64                 `json:"sealed"`
	Counts []schemas.RefusalCount `json:"counts"`
}

// SaveCounts replaces the counts that recovery is to put in the final seal. sealed is the Counted of the last seal.
func (l *Log) SaveCounts(sealed uint64, counts []schemas.RefusalCount) error {
	payload, _ := json.Marshal(savedCounts{sealed, counts}) // strings and integers cannot fail
	path := filepath.Join(l.dir, countsName)
	if err := os.WriteFile(path+".tmp", appendFrame(nil, Report, Position{}, payload), 0o600); err != nil {
		return err
	}
	return os.Rename(path+".tmp", path)
}

// addSavedCounts gives a final seal the counts that no earlier seal has taken.
func (l *Log) addSavedCounts(seal *schemas.Seal) {
	data, _ := os.ReadFile(filepath.Join(l.dir, countsName)) // most streams have none
	frame, _, _ := parseFrame(data)
	var saved savedCounts
	if json.Unmarshal(frame.Payload, &saved) != nil || saved.Sealed != seal.Counted {
		return
	}
	seal.Refusals = saved.Counts
	for _, c := range saved.Counts {
		seal.Counted += c.Requests
	}
}
