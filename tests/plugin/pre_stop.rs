//! The pod's preStop hook, which asks the API server whether the plugin is being uninstalled.

use std::{
    io::Write,
    net::{Shutdown, TcpStream},
    process::{Child, Stdio},
};

use serde_json::{Value, json};

use crate::{
    api_server::ApiServer,
    mock::{Connection, Plugin, both, eventually},
};

/// A plugin whose hook is running, and is waiting for the API server.
struct Hook {
    plugin: Plugin,
    server: ApiServer,
    runtime: Connection,
    process: Child,
    request: TcpStream,
}

impl Hook {
    fn start(node_annotations: Value) -> Self {
        let (mut plugin, server) = (Plugin::start(), ApiServer::start(node_annotations, json!([])));
        plugin.kill();
        server.restart(&mut plugin);
        let (runtime, _) = plugin.synchronized(&[]);
        let process = plugin.client(&["pre-stop"]).stdout(Stdio::null()).spawn().unwrap();
        let request = server.take_request("/daemonsets/");
        Self { plugin, server, runtime, process, request }
    }

    /// Answers with the DaemonSet's pod spec, or that it has gone, and waits for the hook to end.
    fn finish(&mut self, pod: Option<Value>) {
        let (code, body) = match pod {
            Some(pod) => {
                let spec = json!({"selector": {}, "template": {"spec": pod}});
                (200, json!({"metadata": {"name": "temper"}, "spec": spec}))
            }
            None => (404, json!({"kind": "Status", "status": "Failure", "code": 404})),
        };
        write!(self.request, "HTTP/1.1 {code} Mock\r\nconnection: close\r\n\r\n{body}").unwrap();
        self.request.shutdown(Shutdown::Write).unwrap();
        assert!(self.process.wait().unwrap().success());
    }

    fn is_in_safe_mode(&self) -> bool {
        self.plugin.status("json").contains(r#""safeMode": true"#)
    }
}

#[test]
fn the_runtime_is_answered_while_the_hook_waits_for_the_api_server() {
    let mut hook = Hook::start(json!({}));
    hook.runtime.call("StopContainer", &both("any", "normal", 100, ""));
    // Had that reply waited for the hook, the hook would have given up on the API server by now.
    hook.finish(None);
    assert!(hook.is_in_safe_mode());
    hook.server.await_write("/metadata/labels/temper.nri.io~1mode", Value::Null);
}

#[test]
fn the_hook_of_an_upgrade_leaves_safe_mode_on() {
    let mut hook = Hook::start(json!({"safe-mode.temper.nri.io": "true"}));
    // In a cluster, the deletion of the plugin's own pod changes the list of pods at this moment.
    let metadata = json!({"uid": "new-pod", "resourceVersion": "2"});
    let event = json!({"type": "ADDED", "object": {"metadata": metadata}});
    let mut watch = hook.server.take_request("/api/v1/pods?");
    writeln!(watch, "{event}").unwrap();
    let checkpoint = hook.plugin.path("run/state.json");
    eventually(|| std::fs::read_to_string(&checkpoint).ok().filter(|it| it.contains("new-pod")));
    hook.finish(Some(json!({"containers": []})));
    assert!(hook.is_in_safe_mode());
    assert_eq!(hook.runtime.create("web", "normal", 100).0, "");
}

#[test]
fn a_node_that_the_daemon_sets_affinity_leaves_out_gets_its_cpus_back() {
    for (operator, is_uninstalled) in [("DoesNotExist", false), ("Exists", true)] {
        let terms = json!([{"matchExpressions": [{"key": "gpu", "operator": operator}]}]);
        let nodes =
            json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
        let mut hook = Hook::start(json!({}));
        hook.finish(Some(json!({"containers": [], "affinity": {"nodeAffinity": nodes}})));
        assert_eq!(hook.is_in_safe_mode(), is_uninstalled);
    }
}
