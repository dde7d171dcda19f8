package rig

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// Options shape a private broker.
type Options struct {
	// Advanced is the inside of advanced.config's list.
	Advanced string
	// Plugins are enabled beside rabbitmq_management and rabbitmq_stream.
	Plugins []string
	// Config is added to rabbitmq.conf. A key here replaces the rig's.
	Config string
	// TLS adds TLS listeners for 0-9-1, streams and management. They check a
	// client's certificate when it sends one.
	TLS bool
}

// Cluster is a private cluster. A vhost made on one node is on all.
type Cluster struct{ Nodes []*Node }

// StartNode starts a private broker, which ends with the test.
func StartNode(t T, options Options) *Node {
	t.Helper()
	return StartCluster(t, 1, options).Nodes[0]
}

// StartCluster boots that many nodes at once and waits until they have joined.
func StartCluster(t T, size int, options Options) *Cluster {
	t.Helper()
	dir := TempDir(t)
	var authority *Authority
	if options.TLS {
		authority = newAuthority(t, dir)
	}
	cluster := &Cluster{}
	var ports []int
	for i := range size {
		node := newNode(t, dir, "rabbit"+strconv.Itoa(i+1), authority)
		cluster.Nodes = append(cluster.Nodes, node)
		for _, listener := range node.listeners {
			ports = append(ports, listener.port)
		}
	}
	host := findHost(t, dir, ports)
	host.env = append(host.env, erlangEnvironment(t, dir)...)
	writeFile(t, filepath.Join(dir, advancedConfig), "["+options.Advanced+"].\n")
	StartProcess(t, host.command(nil, "epmd"))
	Eventually(t, "epmd answers", func() bool { return host.command(nil, "epmd", "-names").Run() == nil })

	for _, node := range cluster.Nodes {
		node.host = host
		node.configure(t, options, cluster.Nodes)
		node.launch(t)
		t.Cleanup(func() { node.finish(t) })
	}
	for _, node := range cluster.Nodes {
		node.awaitBoot(t)
	}
	Eventually(t, "the nodes form one cluster", func() bool {
		nodes, err := cluster.Nodes[0].Management.ListNodes()
		return err == nil && len(nodes) == size
	})
	return cluster
}

// URLs reach a vhost through each node.
func (c *Cluster) URLs(vhost *VHost) []string {
	var urls []string
	for _, node := range c.Nodes {
		urls = append(urls, vhost.URLAt(node.Address))
	}
	return urls
}

const advancedConfig = "advanced.config"

// erlangEnvironment is what the nodes of one cluster and their tools share.
func erlangEnvironment(t T, dir string) []string {
	t.Helper()
	// Written here because nodes that boot together would race to make it.
	writeFile(t, filepath.Join(dir, ".erlang.cookie"), randomName("cookie"))
	const quiet = "+sbwt none +sbwtdcpu none +sbwtdio none -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
	return []string{
		"HOME=" + dir,
		"LC_ALL=C.UTF-8",
		"ERL_EPMD_ADDRESS=127.0.0.1",
		"ERL_EPMD_PORT=" + strconv.Itoa(FreePort(t)),
		"ERL_CRASH_DUMP_SECONDS=0",
		"RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS=" + quiet,
		"RABBITMQ_CTL_ERL_ARGS=" + quiet,
		"RABBITMQ_CTL_DIST_PORT_MIN=0",
		"RABBITMQ_CTL_DIST_PORT_MAX=0",
		"RABBITMQ_CONF_ENV_FILE=" + filepath.Join(dir, "none.conf"),
		"RABBITMQ_ADVANCED_CONFIG_FILE=" + filepath.Join(dir, advancedConfig),
		// The start script then becomes the broker, in place of forking it.
		"RUNNING_UNDER_SYSTEMD=true",
	}
}

// listener is a port with the format of its lines in rabbitmq.conf, given the
// bind address and the port.
type listener struct {
	format string
	port   int
}

func newNode(t T, clusterDir, name string, authority *Authority) *Node {
	t.Helper()
	dir := filepath.Join(clusterDir, name)
	Check(t, "make a folder", os.Mkdir(dir, 0o700))
	n := &Node{Name: name + "@localhost", Authority: authority, dir: dir, logFile: logFile(filepath.Join(dir, "log"))}
	listen := func(format string) int {
		port := FreePort(t)
		n.listeners = append(n.listeners, listener{format, port})
		return port
	}
	n.Broker = &Broker{
		Admin:         User{"guest", "guest"},
		Address:       loopback(listen("listeners.tcp.default = %s:%d")),
		ManagementURL: "http://" + loopback(listen("management.tcp.ip = %s\nmanagement.tcp.port = %d")),
		StreamPort:    listen("stream.listeners.tcp.1 = %s:%d\nstream.advertised_port = %[2]d"),
	}
	if authority != nil {
		n.TLSAddress = loopback(listen("listeners.ssl.default = %s:%d"))
		n.TLSManagementURL = "https://" + loopback(listen("management.ssl.ip = %s\nmanagement.ssl.port = %d"))
		n.TLSStreamPort = listen("stream.listeners.ssl.1 = %s:%d\nstream.advertised_tls_port = %[2]d")
	}
	n.env = []string{
		"RABBITMQ_NODENAME=" + n.Name,
		"RABBITMQ_DIST_PORT=" + strconv.Itoa(FreePort(t)),
		"RABBITMQ_CONFIG_FILE=" + n.path("rabbitmq.conf"),
		"RABBITMQ_ENABLED_PLUGINS_FILE=" + n.path("plugins"),
		"RABBITMQ_MNESIA_BASE=" + n.DataDir(),
		"RABBITMQ_LOG_BASE=" + n.path("logs"),
		"RABBITMQ_LOGS=-",
		"RABBITMQ_PID_FILE=" + n.path("pid"),
	}
	return n
}

func (n *Node) configure(t T, options Options, cluster []*Node) {
	t.Helper()
	plugins := append([]string{"rabbitmq_management", "rabbitmq_stream"}, options.Plugins...)
	writeFile(t, n.path("plugins"), "["+strings.Join(plugins, ",")+"].\n")

	lines := []string{
		"distribution.listener.interface = 127.0.0.1",
		"stream.advertised_host = 127.0.0.1",
		"log.console.use_colors = off",
		"collect_statistics_interval = 1000",
	}
	if n.host.wrapper != nil {
		lines = append(lines, "loopback_users.guest = false")
	}
	for _, l := range n.listeners {
		lines = append(lines, fmt.Sprintf(l.format, n.host.bind, l.port))
	}
	if len(cluster) > 1 {
		lines = append(lines, "cluster_formation.peer_discovery_backend = classic_config")
		for i, peer := range cluster {
			lines = append(lines, fmt.Sprintf("cluster_formation.classic_config.nodes.%d = %s", i+1, peer.Name))
		}
	}
	if n.Authority != nil {
		server := n.Authority.Issue(t, "localhost")
		for _, section := range []string{"ssl_options", "management.ssl"} {
			lines = append(lines, section+".cacertfile = "+n.Authority.File, section+".certfile = "+server.CertFile,
				section+".keyfile = "+server.KeyFile, section+".verify = verify_peer", section+".fail_if_no_peer_cert = false")
		}
	}
	writeFile(t, n.path("rabbitmq.conf"), strings.Join(append(lines, options.Config), "\n")+"\n")
}
