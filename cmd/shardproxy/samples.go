package main

import (
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/shardproxy/shardproxy/internal/admin/advise"
	"github.com/shardproxy/shardproxy/internal/message/wire"
)

const sampleHelp = "`FILE` of messages as the management API gives them, or of JSON bodies; - for standard input, or the JSON itself"

// readSamples also reports whether there are more than limit.
func readSamples(cmd *cobra.Command, given string, limit int) (messages []wire.Message, more bool, err error) {
	var source io.Reader
	switch {
	case given == "-":
		source = cmd.InOrStdin()
	case strings.HasPrefix(given, "{"), strings.HasPrefix(given, "[{"):
		source = strings.NewReader(given)
	default:
		file, err := os.Open(given)
		if err != nil {
			return nil, false, usageErrorf("--sample: %w", err)
		}
		defer file.Close()
		source = file
	}
	messages, more, err = advise.ReadSamples(source, limit)
	if err != nil {
		return nil, false, usageErrorf("--sample: %w", err)
	}
	return messages, more, nil
}
