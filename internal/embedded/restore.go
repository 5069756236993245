package embedded

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// restoring stands in the layout file until a restore has finished, so that a
// directory whose restore was killed is never served.
const restoring = "restoring"

// Restore fills options.Dir, which must be missing or empty, from an archive
// that [Backup] wrote. If it fails, it leaves the directory as it found it.
func Restore(ctx context.Context, archive string, options Options) error {
	if err := restore(ctx, archive, options); err != nil {
		return fmt.Errorf("restore %s into %s: %w", archive, options.Dir, err)
	}
	return nil
}

func restore(ctx context.Context, archive string, options Options) error {
	existing, err := contents(options.Dir)
	created := errors.Is(err, fs.ErrNotExist)
	if err != nil && !created {
		return err
	}
	if len(existing) > 0 {
		return fmt.Errorf("the directory is not empty (it holds %s); name a new one", existing[0].Name())
	}
	file, err := os.Open(archive)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	body, err := checkArchive(ctx, file)
	if err != nil {
		return err
	}
	lock, err := lockDir(options.Dir)
	if err != nil {
		return err
	}
	defer func() { _ = lock.Close() }()
	// Checking a large archive takes long enough for a server to have come and gone.
	if existing, err = contents(options.Dir); err != nil || len(existing) > len([]string{lockFile, layoutFile}) {
		return errors.Join(errors.New("something else wrote to the directory meanwhile; name a new one"), err)
	}
	if err = fill(ctx, archive, body, options); err == nil {
		return nil
	}
	written, listErr := contents(options.Dir)
	for _, entry := range written {
		err = errors.Join(err, os.RemoveAll(filepath.Join(options.Dir, entry.Name())))
	}
	if created {
		err = errors.Join(err, os.Remove(options.Dir))
	}
	return errors.Join(err, listErr)
}

// contents lists dir, apart from the folder that a new volume comes with.
func contents(dir string) ([]fs.DirEntry, error) {
	entries, err := os.ReadDir(dir)
	return slices.DeleteFunc(entries, func(e fs.DirEntry) bool { return e.Name() == "lost+found" }), err
}

func fill(ctx context.Context, archive string, body io.Reader, options Options) error {
	layout := filepath.Join(options.Dir, layoutFile)
	if err := replaceFile(layout, []byte(restoring)); err != nil {
		return err
	}
	stage, err := newStage(options.Dir)
	if err != nil {
		return err
	}
	if err := unpackArchive(ctx, body, stage); err != nil {
		return err
	}
	if err := checkLayout(stage); err != nil {
		return err
	}
	if err := restoreWarehouse(ctx, stage, options); err != nil {
		return err
	}
	for _, name := range []string{ControlFile, countersFile, SpoolDir} {
		err := os.Rename(filepath.Join(stage, name), filepath.Join(options.Dir, name))
		if err != nil && (name == ControlFile || !errors.Is(err, fs.ErrNotExist)) {
			return err
		}
	}
	if err := os.RemoveAll(filepath.Join(stage, warehouseEntry)); err != nil {
		return err
	}
	if err := markRestored(options.Dir, archive); err != nil {
		return err
	}
	if err := syncTree(options.Dir); err != nil {
		return err
	}
	if err := commitFile(filepath.Join(stage, layoutFile), layout); err != nil {
		return err
	}
	return os.RemoveAll(stage)
}

func restoreWarehouse(ctx context.Context, stage string, options Options) error {
	server, err := StartClickHouse(ctx, options)
	if err != nil {
		return err
	}
	return errors.Join(server.transfer(ctx, "RESTORE DATABASE %s FROM File('%s')", stage), server.Close())
}

func syncTree(dir string) error {
	return fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case name == "lost+found":
			return fs.SkipDir
		case err != nil || entry.Type() == fs.ModeSymlink:
			return err
		}
		return syncPath(filepath.Join(dir, name))
	})
}
