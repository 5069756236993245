package cli

import (
	_ "embed"
	"errors"
	"io/fs"
	"os"

	"github.com/spf13/cobra"
)

//go:embed starter.yaml
var starterConfig []byte

func (a *app) initCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "init [FILE]",
		Short: "Write a commented starter config, by default to tollbook.yaml",
		Example: `  tollbook init
  tollbook init - | less`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			path := "tollbook.yaml"
			if len(args) == 1 {
				path = args[0]
			}
			if path == "-" {
				_, err := a.stdout.Write(starterConfig)
				return wrote(err)
			}
			file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
			if errors.Is(err, fs.ErrExist) {
				return usageError("%s exists already, and is left as it is; name another file", path)
			} else if err != nil {
				return err
			}
			_, err = file.Write(starterConfig)
			if err := errors.Join(err, file.Close()); err != nil {
				return err
			}
			a.say("Wrote %s. Next: tollbook serve --config %[1]s --upstream http://127.0.0.1:9000", path)
			return nil
		},
	}
}
