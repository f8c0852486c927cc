//! The API server's way into the guest, which keeps its connections off the host's network.
//!
//! The API server is configured to send whatever is bound for a node or a pod to a Unix socket, as
//! an HTTP CONNECT. Only the port is taken from that, and it is reached on the guest's loopback.

use std::{
    ffi::OsString,
    fs,
    io::{Read, Write},
    os::{
        fd::OwnedFd,
        unix::net::{UnixListener, UnixStream},
    },
    path::Path,
    process::{Command, Stdio},
    thread,
};

use anyhow::{Context, Result};
use serde_json::json;

use crate::Guest;

/// Starts serving in the folder, and writes the API server's `egress.json` there.
pub fn start(guest: &Guest, folder: &Path) -> Result<()> {
    let socket = folder.join("egress.sock");
    let connection =
        json!({"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": socket}}});
    let config = json!({
        "apiVersion": "apiserver.k8s.io/v1beta1", "kind": "EgressSelectorConfiguration",
        "egressSelections": [{"name": "cluster", "connection": connection}],
    });
    fs::write(folder.join("egress.json"), config.to_string())?;
    let (listener, mut ssh) = (UnixListener::bind(socket)?, Command::new("ssh"));
    guest.add_destination(&mut ssh);
    let destination: Vec<OsString> = ssh.get_args().map(OsString::from).collect();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let destination = destination.clone();
            thread::spawn(move || connect(client, &destination));
        }
    });
    Ok(())
}

fn connect(mut client: UnixStream, destination: &[OsString]) -> Result<()> {
    // A buffer would swallow what follows the request.
    let (mut head, mut byte) = (String::new(), [0]);
    while !head.ends_with("\r\n\r\n") {
        client.read_exact(&mut byte)?;
        head.push(byte[0].into());
    }
    let address = head.split(' ').nth(1).and_then(|address| address.rsplit_once(':'));
    let port: u16 = address.context("not a CONNECT")?.1.parse()?;
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
    let mut ssh = Command::new("ssh");
    ssh.args(["-W", &format!("127.0.0.1:{port}")]).args(destination).stderr(Stdio::null());
    ssh.stdin(OwnedFd::from(client.try_clone()?)).stdout(OwnedFd::from(client)).status()?;
    Ok(())
}
