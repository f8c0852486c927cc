//! A runtime's end of NRI. It encodes by field number, so it shares no mistake with our .proto.

use std::{
    fs::{self, File},
    io::{Read, Write},
    mem::replace,
    net::{TcpListener, TcpStream},
    os::unix::net::{UnixListener, UnixStream},
    path::PathBuf,
    process::{Child, Command},
    thread::sleep,
    time::{Duration, Instant},
};

use protobuf::{CodedInputStream, CodedOutputStream, Message};
use tempfile::TempDir;
use ttrpc::proto::{MessageHeader, Request, Response};

use crate::{FOUR_BY_TWO, personality::Personality, temper};

const PATIENCE: Duration = Duration::from_secs(30);

pub fn field(number: u32, content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut bytes = Vec::new();
    CodedOutputStream::vec(&mut bytes).write_bytes(number, content.as_ref()).unwrap();
    bytes
}

pub fn number(number: u32, value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    CodedOutputStream::vec(&mut bytes).write_uint64(number, value).unwrap();
    bytes
}

/// Every length-delimited field at the end of `path`.
pub fn at(message: &[u8], path: &[u32]) -> Vec<Vec<u8>> {
    let Some((&wanted, rest)) = path.split_first() else {
        return vec![message.to_vec()];
    };
    let (mut input, mut found) = (CodedInputStream::from_bytes(message), Vec::new());
    while let Some(tag) = input.read_raw_tag_or_eof().unwrap() {
        match tag & 7 {
            2 => found.extend(
                Some(input.read_bytes().unwrap())
                    .filter(|_| tag >> 3 == wanted)
                    .iter()
                    .flat_map(|inner| at(inner, rest)),
            ),
            _ => drop(input.read_uint64().unwrap()),
        }
    }
    found
}

pub fn text_at(message: &[u8], path: &[u32]) -> String {
    String::from_utf8(at(message, path).concat()).unwrap()
}

/// `id=cpus` for each update in that field.
pub fn updates(reply: &[u8], list: u32) -> Vec<String> {
    at(reply, &[list])
        .iter()
        .map(|update| format!("{}={}", text_at(update, &[1]), text_at(update, &[2, 1, 2, 6])))
        .collect()
}

pub fn pod(name: &str, tier: &str) -> Vec<u8> {
    let annotation = [field(1, "tier.temper.nri.io"), field(2, tier)].concat();
    [
        field(1, name),
        field(2, name),
        field(4, "ml"),
        field(6, annotation),
        field(8, field(3, "/kubepods/burstable/pod1")),
    ]
    .concat()
}

pub fn resources(millicores: u64, cpus: &str) -> Vec<u8> {
    field(2, [field(1, number(1, millicores * 1024 / 1000)), field(6, cpus)].concat())
}

pub fn container(name: &str, millicores: u64, cpus: &str) -> Vec<u8> {
    [
        field(1, name),
        field(2, name),
        field(3, "main"),
        number(4, 3),
        field(11, field(3, resources(millicores, cpus))),
    ]
    .concat()
}

/// The fields of a Synchronize, or of an event, for a pod of one container.
pub fn both(name: &str, tier: &str, millicores: u64, cpus: &str) -> Vec<u8> {
    [field(1, pod(name, tier)), field(2, container(name, millicores, cpus))].concat()
}

pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(began.elapsed() < PATIENCE, "it never happened");
        sleep(Duration::from_millis(10));
    }
}

fn get(mut socket: impl Read + Write, route: &str) -> String {
    let mut response = String::new();
    socket.write_all(format!("GET {route} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
    socket.read_to_string(&mut response).unwrap();
    response
}

pub struct Plugin {
    pub process: Child,
    /// The runtime that its next connection reaches.
    pub personality: Personality,
    folder: TempDir,
    topology: &'static str,
    listener: Option<UnixListener>,
}

impl Plugin {
    /// Before the socket exists.
    pub fn start() -> Self {
        Self::start_on(FOUR_BY_TWO)
    }

    pub fn start_on(topology: &'static str) -> Self {
        Self::start_in(TempDir::new().unwrap(), topology)
    }

    /// A plugin that writes cpusets as it does on a node, but to the plain files of `add_cgroup`.
    pub fn start_with_cgroups(topology: &'static str) -> Self {
        let folder = TempDir::new_in("/dev/shm").unwrap();
        fs::create_dir(folder.path().join("cgroup")).unwrap();
        fs::write(folder.path().join("cgroup/cgroup.controllers"), "cpuset cpu").unwrap();
        Self::start_in(folder, topology)
    }

    pub fn add_cgroup(&self, path: &str) {
        let folder = self.path("cgroup").join(path.trim_start_matches('/'));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("cpuset.cpus"), "").unwrap();
    }

    fn start_in(folder: TempDir, topology: &'static str) -> Self {
        fs::write(folder.path().join("config"), "").unwrap();
        let process = Self::command(&folder, topology).spawn().unwrap();
        Self {
            process,
            personality: Personality::from_environment(),
            folder,
            topology,
            listener: None,
        }
    }

    fn command(folder: &TempDir, topology: &str) -> Command {
        let (mut command, cgroups) = (temper(), folder.path().join("cgroup"));
        if cgroups.exists() {
            // In these namespaces it has no privilege, and sees neither sched_ext nor a real cgroup.
            let script = r#"mount --bind "$0" /sys/fs/cgroup && mount -t tmpfs none /sys/kernel &&
                exec "$@""#;
            let binary = replace(&mut command, Command::new("unshare")).get_program().to_owned();
            command.args(["--map-root-user", "--mount", "sh", "-c", script]).arg(cgroups);
            command.arg(binary).args(["run", "--no-tracing"]);
        } else {
            command.args(["run", "--scheduler", "off"]);
        }
        command.args(["--topology", topology]);
        for (flag, name) in
            [("--nri-socket", "nri.sock"), ("--run-dir", "run"), ("--config", "config")]
        {
            command.arg(flag).arg(folder.path().join(name));
        }
        command.stderr(
            File::options().create(true).append(true).open(folder.path().join("log")).unwrap(),
        );
        command
    }

    pub fn another(&self) -> Command {
        Self::command(&self.folder, self.topology)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }

    pub fn resident_kib(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
        line.trim_end_matches("kB").trim().parse().unwrap()
    }

    /// The whole log, once it holds `text`.
    pub fn log_with(&self, text: &str) -> String {
        eventually(|| fs::read_to_string(self.path("log")).ok().filter(|log| log.contains(text)))
    }

    /// A command that reaches this plugin, run in its folder.
    pub fn client(&self, arguments: &[&str]) -> Command {
        let mut command = temper();
        command.args(arguments).args(["--run-dir", "run"]).current_dir(self.folder.path());
        command
    }

    pub fn status(&self, format: &str) -> String {
        String::from_utf8(self.client(&["status", "-o", format]).output().unwrap().stdout).unwrap()
    }

    /// The whole response from its admin socket.
    pub fn get(&self, route: &str) -> String {
        get(eventually(|| UnixStream::connect(self.path("run/admin.sock")).ok()), route)
    }

    /// The whole response from its metrics port.
    pub fn get_from(&self, address: (&str, u16), route: &str) -> String {
        get(eventually(|| TcpStream::connect(address).ok()), route)
    }

    /// Configures a metrics address with this host, and returns its port once that answers.
    pub fn serve_metrics(&self, host: &str) -> u16 {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        fs::write(self.path("config"), format!("metricsAddress: '{host}:{port}'")).unwrap();
        self.get_from(("127.0.0.1", port), "/healthz");
        port
    }

    /// Takes its next connection through registration and Configure.
    pub fn accept(&mut self) -> Connection {
        let path = self.path("nri.sock");
        let listener = self.listener.get_or_insert_with(|| UnixListener::bind(path).unwrap());
        listener.set_nonblocking(true).unwrap();
        let (socket, _) = eventually(|| listener.accept().ok());
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut connection = Connection(socket, self.personality);

        let registration = Request::parse_from_bytes(&connection.receive(2)).unwrap();
        assert_eq!(
            (registration.method.as_str(), text_at(&registration.payload, &[1]).as_str()),
            ("RegisterPlugin", "temper")
        );
        // Configure may come before the reply to the registration.
        assert_eq!(
            connection.call("Configure", &self.personality.introduction()),
            number(2, 0x7ff)
        );
        connection.send(2, MessageHeader::new_response(1, 0), &[]);
        connection
    }

    pub fn synchronized(&mut self, listed: &[u8]) -> (Connection, Vec<String>) {
        let mut connection = self.accept();
        let updates = updates(&connection.call("Synchronize", listed), 1);
        (connection, updates)
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        self.kill();
    }
}

pub struct Connection(pub UnixStream, Personality);

impl Connection {
    pub fn send(&mut self, channel: u32, mut header: MessageHeader, payload: &[u8]) {
        header.length = payload.len() as u32;
        let message = [&Vec::from(header), payload].concat();
        self.0
            .write_all(
                &[&channel.to_be_bytes(), &(message.len() as u32).to_be_bytes(), &message[..]]
                    .concat(),
            )
            .unwrap();
    }

    pub fn receive(&mut self, channel: u32) -> Vec<u8> {
        let mut message = Vec::new();
        while message.len() < 10
            || message.len() < 10 + MessageHeader::from(&message[..10]).length as usize
        {
            let mut header = [0; 8];
            self.0.read_exact(&mut header).unwrap();
            let length = u64::from_be_bytes(header) & 0xffff_ffff;
            assert!(header[..4] == channel.to_be_bytes() && length <= 4096);
            // A debug build would grow a `Vec` byte by byte, and a reply's time would be the mock's.
            let frame = &mut [0; 4096][..length as usize];
            self.0.read_exact(frame).unwrap();
            message.extend_from_slice(frame);
        }
        message.split_off(10)
    }

    pub fn request(&mut self, method: &str, payload: &[u8]) {
        let payload = self.1.rewrite(method, payload);
        let request =
            [field(1, "nri.pkg.api.v1alpha1.Plugin"), field(2, method), field(3, payload)].concat();
        self.send(1, MessageHeader::new_request(1, 0), &request);
    }

    pub fn response(&mut self) -> Response {
        Response::parse_from_bytes(&self.receive(1)).unwrap()
    }

    pub fn call(&mut self, method: &str, payload: &[u8]) -> Vec<u8> {
        self.request(method, payload);
        let response = self.response();
        assert_eq!(response.status.code.value(), 0, "{method} failed");
        response.payload
    }

    /// The new container's cpuset, and the updates to others.
    pub fn create(&mut self, name: &str, tier: &str, millicores: u64) -> (String, Vec<String>) {
        let reply = self.call("CreateContainer", &both(name, tier, millicores, ""));
        (text_at(&reply, &[1, 6, 2, 2, 6]), updates(&reply, 2))
    }
}
