package embedded

import (
	"archive/tar"
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"
)

// FuzzArchive wants an entry of any name and kind, with any bytes after it, to make only the plain files of a backup.
func FuzzArchive(f *testing.F) {
	compressor, err := zstd.NewWriter(nil)
	if err != nil {
		f.Fatal(err)
	}
	f.Add("spool/a.stream/1.seg", byte(tar.TypeReg), []byte(nil))
	f.Add("spool/../../outside", byte(tar.TypeReg), []byte("rest"))
	f.Add("spool", byte(tar.TypeSymlink), make([]byte, 1024))
	f.Fuzz(func(t *testing.T, name string, kind byte, rest []byte) {
		var entries bytes.Buffer
		_ = tar.NewWriter(&entries).WriteHeader(&tar.Header{Name: name, Typeflag: kind, Linkname: ".."}) // if it cannot be written, rest is all
		around := t.TempDir()
		_ = unpackArchive(t.Context(), bytes.NewReader(compressor.EncodeAll(append(entries.Bytes(), rest...), nil)), filepath.Join(around, "a", "stage"))
		err := fs.WalkDir(os.DirFS(around), ".", func(path string, entry fs.DirEntry, err error) error {
			if err != nil || path == "." || path == "a" || path == "a/stage" {
				return err
			}
			inside, ok := strings.CutPrefix(path, "a/stage/")
			if root, _, _ := strings.Cut(inside, "/"); !ok || !slices.Contains(archiveRoots, root) || !entry.IsDir() && !entry.Type().IsRegular() {
				t.Errorf("it made %s, of type %v", path, entry.Type())
			}
			if entry.IsDir() && strings.Count(path, "/") > 8 {
				return fs.SkipDir
			}
			return nil
		})
		if err != nil {
			t.Log(err) // a name that the file system cannot list
		}
	})
}
