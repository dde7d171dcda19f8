package telemetry

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/go-rod/rod"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func openBrowser(t *testing.T) *rod.Browser {
	t.Helper()
	chromium, err := exec.LookPath("chromium")
	if err != nil {
		rig.Missing(t, "chromium")
	}
	profile := rig.TempDir(t)
	args := []string{
		"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
		"--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
		"--remote-debugging-port=0", "--user-data-dir=" + profile,
	}
	if os.Geteuid() == 0 {
		args = append(args, "--no-sandbox")
	}
	rig.StartProcess(t, exec.Command(chromium, args...))
	var portAndPath []string
	rig.Eventually(t, "chromium to listen", func() bool {
		content, _ := os.ReadFile(filepath.Join(profile, "DevToolsActivePort"))
		portAndPath = strings.Fields(string(content))
		return len(portAndPath) == 2
	})
	browser := rod.New().Context(t.Context()).ControlURL("ws://127.0.0.1:" + portAndPath[0] + portAndPath[1])
	rig.Check(t, "connecting to chromium", browser.Connect())
	return browser
}

func TestPageIsLiveAndShowsMarkupAsText(t *testing.T) {
	markup := func(place string) string { return `"><img src=x onerror=alert(1)>` + place }
	var published atomic.Uint64
	served := start(t, Options{Local: func() status.Report {
		lagging := oneQueue(markup("queue"), []status.ShardReport{
			{Role: status.RoleActive, Backlog: 4321, Published: published.Add(100)}, {Role: status.RoleOwner},
		})
		lagging.KeyedMessages, lagging.HotKeys = 10, []status.HotKey{{Key: markup("key\u202e"), Count: 9}}
		lagging.StuckMessages, lagging.Stuck = 1, []status.Message{
			{Key: markup("stuck"), MessageID: "</td><script>alert(2)</script>", Consumer: markup("consumer"), Member: markup("pod"), Seconds: 33, Deliveries: 1571},
		}
		lagging.Pauses, lagging.InletBacklog = []status.Pause{{Key: markup("paused")}}, 77
		changing := oneQueue("wide", make([]status.ShardReport, 1024))
		changing.Blockers = []string{markup("blocker")}
		return status.Report{
			Member: markup("member"), Queues: []status.QueueReport{lagging, changing},
			Problems: []status.Problem{{Code: "not-sharded", Cause: markup("cause")}},
		}
	}})
	page := openBrowser(t).MustPage()
	page.MustEvalOnNewDocument(`window.faults = [];
		for (const kind of ["error", "securitypolicyviolation"]) addEventListener(kind, () => faults.push(kind), true);`)
	page.MustNavigate("http://" + served.Address()).MustWaitLoad()
	holds := func(script string) bool { return page.MustEval("() => " + script).Bool() }

	rig.Eventually(t, "a plot of two samples", func() bool { return holds(`document.querySelector("polyline")?.points.length > 1`) })
	text := page.MustElement("main").MustText()
	for _, want := range []string{
		markup("queue"), markup(`key\u202e`), markup("member"), markup("blocker"), markup("cause"), "4,321", "lagging", "--key SPEC --finer",
		markup("stuck"), "</td><script>alert(2)</script>", markup("consumer"), markup("pod"), "33 s", "1,571", markup("paused"), "77 are in the inlet",
	} {
		if !strings.Contains(text, want) {
			t.Errorf("the page lacks %s in:\n%s", want, text)
		}
	}
	for _, script := range []string{
		`faults.length === 0`,
		`!document.querySelector("main img, main script")`,
		`document.querySelectorAll(".dense [data-health=unread]").length === 1024`,
		`performance.getEntriesByType("resource").every((r) => r.name.startsWith(location.origin))`,
		`document.documentElement.scrollWidth <= innerWidth`,
	} {
		if !holds(script) {
			t.Errorf("not true: %s", script)
		}
	}
	rig.Check(t, "stopping", served.Shutdown(t.Context()))
	rig.Eventually(t, "the page to say that it is stale", func() bool { return holds(`document.body.innerText.includes("Out of date")`) })
}

func TestPageHidesKeysUntilALogin(t *testing.T) {
	served := start(t, Options{Local: reportWithKeys, Password: adminPassword, DistrustLoopback: true})
	// The browser answers a challenge with the address's account, as a person would at the prompt.
	page := openBrowser(t).MustPage("http://anyone:" + adminPassword() + "@" + served.Address()).MustWaitLoad()
	text := func() string {
		shown, err := page.Eval("() => document.body.innerText")
		if err != nil {
			return ""
		}
		return shown.Value.Str()
	}
	rig.Eventually(t, "the status", func() bool { return strings.Contains(text(), "4,321") })
	if shown := text(); strings.Contains(shown, secretKey) || !strings.Contains(shown, "are hidden") {
		t.Errorf("before the login:\n%s", shown)
	}
	page.MustElementR("a", "Log in").MustClick()
	rig.Eventually(t, "the keys", func() bool { return strings.Contains(text(), secretKey) && !strings.Contains(text(), "hidden") })
}
