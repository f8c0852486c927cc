//! A stand-in for the Kubernetes API server on the loopback. It lists fixed objects, never sends a
//! watch event, and keeps what the plugin writes.

use std::{
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

use serde_json::{Value, json};

use crate::mock::{Plugin, eventually};

const NODE: &str = "node";

pub struct ApiServer {
    port: u16,
    written: Arc<Mutex<Vec<Value>>>,
}

/// The lists that the server answers with.
struct Lists {
    nodes: Value,
    pods: Value,
}

impl ApiServer {
    /// Serves one node with these annotations, and an array of pods.
    pub fn start(node_annotations: Value, pods: Value) -> Self {
        let list = |items| json!({"metadata": {"resourceVersion": "1"}, "items": items});
        let node = json!({"metadata": {"name": NODE, "annotations": node_annotations}});
        Self::serve(Some(Lists { nodes: list(json!([node])), pods: list(pods) }))
    }

    /// Answers every request with 503.
    pub fn unavailable() -> Self {
        Self::serve(None)
    }

    fn serve(lists: Option<Lists>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { port: listener.local_addr().unwrap().port(), written: Arc::default() };
        let (lists, written) = (Arc::new(lists), server.written.clone());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (lists, written) = (lists.clone(), written.clone());
                thread::spawn(move || answer(&client, lists.as_ref().as_ref(), &written));
            }
        });
        server
    }

    /// Starts the plugin again as a client of this server. Its last process must have ended.
    pub fn restart(&self, plugin: &mut Plugin) {
        let kubeconfig = json!({
            "current-context": "mock",
            "clusters": [{"name": "mock", "cluster": {"server": format!("http://127.0.0.1:{}", self.port)}}],
            "contexts": [{"name": "mock", "context": {"cluster": "mock", "user": "mock"}}],
            "users": [{"name": "mock", "user": {}}],
        });
        fs::write(plugin.path("kubeconfig"), kubeconfig.to_string()).unwrap();
        let mut command = plugin.another();
        command.args(["--node-name", NODE, "--kubeconfig"]).arg(plugin.path("kubeconfig"));
        // The client would go through a proxy that the host's environment names.
        plugin.process =
            command.env_remove("HTTPS_PROXY").env_remove("https_proxy").spawn().unwrap();
    }

    /// Waits until the plugin has written an object or a patch with this value at the JSON pointer.
    pub fn await_write(&self, pointer: &str, value: Value) {
        let matches = |body: &Value| body.pointer(pointer) == Some(&value);
        eventually(|| self.written.lock().unwrap().iter().any(matches).then_some(()));
    }
}

fn answer(
    mut client: &TcpStream,
    lists: Option<&Lists>,
    written: &Mutex<Vec<Value>>,
) -> io::Result<()> {
    let mut reader = BufReader::new(client);
    let head = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let head: Vec<_> = head.collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body)?;

    let failure = |code: u16| (code, json!({"kind": "Status", "status": "Failure", "code": code}));
    let request = head.first().ok_or(io::ErrorKind::UnexpectedEof)?;
    let (code, reply) = match lists {
        None => failure(503),
        Some(_) if request.contains("watch=true") => {
            client.write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n")?;
            return reader.read_to_end(&mut body).map(drop);
        }
        Some(lists) if request.starts_with("GET /api/v1/nodes?") => (200, lists.nodes.clone()),
        Some(lists) if request.starts_with("GET /api/v1/pods?") => (200, lists.pods.clone()),
        Some(_) if request.starts_with("GET ") => failure(404),
        Some(_) => {
            let object: Value = serde_json::from_slice(&body)?;
            written.lock().unwrap().push(object.clone());
            (200, object)
        }
    };
    write!(client, "HTTP/1.1 {code} Mock\r\nconnection: close\r\n\r\n{reply}")
}
