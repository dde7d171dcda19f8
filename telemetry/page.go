package telemetry

import (
	"embed"
	"net/http"
	"path"
)

//go:embed page
var page embed.FS

// servePage serves the status page and its assets, which link to each other by
// relative paths so that they also work behind a path prefix.
func servePage(w http.ResponseWriter, r *http.Request) {
	http.ServeFileFS(w, r, page, path.Join("page", r.URL.Path))
}
