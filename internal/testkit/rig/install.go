package rig

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

const (
	versionVariable = "RABBITMQ_TEST_VERSION"
	sbinVariable    = "RABBITMQ_TEST_SBIN"
	defaultVersion  = "4.2.5"

	installAdvice = `no RabbitMQ to run against. Do one of these:
  - install micromamba or conda, and RabbitMQ is fetched from conda-forge
  - start Docker, and the official image is used
  - install rabbitmq-server 3.13 or later
  - set RABBITMQ_TEST_SBIN to the sbin folder of an unpacked RabbitMQ
  - set RABBITMQ_TEST_URL, RABBITMQ_TEST_MANAGEMENT and RABBITMQ_TEST_STREAM_PORT to a broker with
    the stream and management plugins (tests that stop or alarm a broker still need one of the above)`
)

// host runs RabbitMQ's programs, on this machine or in a container.
type host struct {
	// bind is where servers listen so that only loopback reaches them.
	bind string
	// wrapper is the command that runs a program there.
	wrapper []string
	env     []string
}

func (h host) command(env []string, args ...string) *exec.Cmd {
	var words []string
	for _, part := range [][]string{h.wrapper, {"env"}, h.env, env, args} {
		words = append(words, part...)
	}
	return exec.Command(words[0], words[1:]...)
}

// findHost finds or installs RabbitMQ. Its programs can use dir and ports.
func findHost(t T, dir string, ports []int) host {
	t.Helper()
	if sbin := os.Getenv(sbinVariable); sbin != "" {
		return unpackedHost(t, sbin)
	}
	version := cmp.Or(os.Getenv(versionVariable), defaultVersion)
	prefix, condaErr := condaPrefix(t, version)
	if condaErr == nil {
		return localHost(filepath.Join(prefix, "lib/rabbitmq/sbin"), filepath.Join(prefix, "bin"))
	}
	if exec.Command("docker", "info").Run() == nil {
		return containerHost(t, "rabbitmq:"+version+"-management", dir, ports)
	}
	// Packages put a wrapper on PATH that insists on their own service account.
	for _, name := range []string{"/usr/lib/rabbitmq/bin/rabbitmq-server", "rabbitmq-server"} {
		if server, err := exec.LookPath(name); err == nil {
			return localHost(filepath.Dir(server))
		}
	}
	t.Fatalf("%s\n(%v)", installAdvice, condaErr)
	return host{}
}

func localHost(folders ...string) host {
	return host{bind: "127.0.0.1", env: []string{"PATH=" + strings.Join(append(folders, os.Getenv("PATH")), ":")}}
}

// unpackedHost fails on a wrong list, so that no other broker stands in unnoticed.
// RabbitMQ's folder comes first, and Erlang's may follow.
func unpackedHost(t T, list string) host {
	t.Helper()
	folders := filepath.SplitList(list)
	// Each package's tests run in a folder of their own.
	if slices.ContainsFunc(folders, func(folder string) bool { return !filepath.IsAbs(folder) }) {
		t.Fatalf("%s needs absolute paths, and is %q", sbinVariable, list)
	}
	_, err := exec.LookPath(filepath.Join(folders[0], "rabbitmq-server"))
	Check(t, "find the broker in "+sbinVariable, err)
	return localHost(folders...)
}

// condaPrefix returns the cached conda-forge build, installing it if need be.
func condaPrefix(t T, version string) (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	prefix := filepath.Join(cache, "shardproxy", "rabbitmq-"+version)
	if err := os.MkdirAll(filepath.Dir(prefix), 0o755); err != nil {
		return "", err
	}
	lock, err := os.Create(prefix + ".lock")
	if err != nil {
		return "", err
	}
	defer func() { _ = lock.Close() }()
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX); err != nil {
		return "", err
	}
	// A package's record is written after its files, and after what it needs.
	if records, _ := filepath.Glob(filepath.Join(prefix, "conda-meta", "rabbitmq-server-*.json")); len(records) > 0 {
		return prefix, nil
	}
	return prefix, condaInstall(t, prefix, version)
}

func condaInstall(t T, prefix, version string) error {
	for _, installer := range []string{"micromamba", "conda"} {
		if _, err := exec.LookPath(installer); err != nil {
			continue
		}
		t.Logf("installing RabbitMQ %s from conda-forge into %s", version, prefix)
		if err := os.RemoveAll(prefix); err != nil {
			return err
		}
		output, err := exec.Command(installer, "create", "--yes", "--quiet", "--prefix", prefix,
			"--override-channels", "--channel", "conda-forge", "rabbitmq-server="+version).CombinedOutput()
		if err != nil {
			return fmt.Errorf("%s: %w\n%s", installer, err, output)
		}
		return nil
	}
	return fmt.Errorf("micromamba and conda: %w", exec.ErrNotFound)
}

// containerHost starts one idle container for all nodes of a cluster, so that
// they are started, signalled and joined just as they are outside one.
func containerHost(t T, image, dir string, ports []int) host {
	t.Helper()
	if exec.Command("docker", "image", "inspect", image).Run() != nil {
		t.Logf("pulling %s", image)
		if output, err := exec.Command("docker", "pull", image).CombinedOutput(); err != nil {
			t.Fatalf("docker pull %s: %v\n%s", image, err, output)
		}
	}
	name := randomName("shardproxy")
	args := []string{"run", "--rm", "--interactive", "--init", "--name", name, "--volume", dir + ":" + dir,
		"--user", strconv.Itoa(os.Getuid()), "--entrypoint", "cat"}
	for _, port := range ports {
		args = append(args, "--publish", loopback(port)+":"+strconv.Itoa(port))
	}
	// The container ends when its input does, so also when this process dies.
	container := exec.Command("docker", append(args, image)...)
	container.Stderr = os.Stderr
	container.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	input, err := container.StdinPipe()
	Check(t, "docker run", err)
	Check(t, "docker run", container.Start())
	t.Cleanup(func() {
		_ = input.Close()
		_ = container.Wait()
	})
	h := host{bind: "0.0.0.0", wrapper: []string{"docker", "exec", name}}
	Eventually(t, "the container runs", func() bool { return h.command(nil, "true").Run() == nil })
	return h
}
