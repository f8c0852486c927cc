//! Noticing promptly that something has written a container's cpuset, as `systemctl daemon-reload`
//! does. Whatever inotify misses is left to the periodic audit.

use std::{
    collections::{HashMap, HashSet},
    io,
    mem::MaybeUninit,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use rustix::{
    fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags},
    io::{Errno, ioctl_fionread},
};

use crate::{
    model::container::ContainerId,
    state::{Event, NodeHandle},
    sys::cgroup,
};

/// Writes are gathered for this long. The plugin's own are among them, and reading those back at once
/// would slow the start of the owner that they make room for.
const GATHERING: Duration = Duration::from_millis(300);
const FIRST_SWEEP: usize = 256;

/// The watched cgroups. Any thread can add one.
pub struct CpusetWatch {
    inotify: OwnedFd,
    files: Mutex<Files>,
}

#[derive(Default)]
struct Files {
    by_watch: HashMap<i32, (ContainerId, PathBuf)>,
    /// The containers in `by_watch`, so that an audit need not ask the kernel about each again.
    containers: HashSet<ContainerId>,
    /// How many there were after the last sweep for those that have gone.
    swept: usize,
}

impl CpusetWatch {
    /// Starts a thread that tells `node` whose cpusets have been written.
    pub fn start(node: NodeHandle) -> io::Result<Arc<Self>> {
        let inotify = inotify::init(CreateFlags::CLOEXEC)?;
        let watch = Arc::new(Self { inotify, files: Mutex::default() });
        let shared = watch.clone();
        thread::Builder::new().name("cpuset-watch".into()).spawn(move || {
            while let Some(touched) = shared.next_batch() {
                node.send(Event::CpusetsTouched(touched));
            }
        })?;
        Ok(watch)
    }

    /// Watches the cpuset in a container's cgroup folder, unless it does already.
    pub fn add(&self, container: &str, folder: &Path) {
        let files = self.files.lock().ok();
        let Some(mut files) = files.filter(|it| !it.containers.contains(container)) else { return };
        let file = folder.join(cgroup::CPUSET);
        if let Ok(watch) = inotify::add_watch(&self.inotify, &file, WatchFlags::MODIFY) {
            files.by_watch.insert(watch, (container.into(), file));
            files.containers.insert(container.into());
        }
        // A cgroup's files go without an event, so their watches would pile up.
        if files.by_watch.len() > FIRST_SWEEP.max(2 * files.swept) {
            for (watch, _) in files.by_watch.extract_if(|_, (_, file)| !file.exists()) {
                let _ = inotify::remove_watch(&self.inotify, watch);
            }
            files.containers = files.by_watch.values().map(|(id, _)| id.clone()).collect();
            files.swept = files.by_watch.len();
        }
    }

    /// Waits for writes, and returns the containers that they were to.
    fn next_batch(&self) -> Option<Vec<ContainerId>> {
        let mut watches = Vec::new();
        while watches.is_empty() {
            watches = self.read_events()?;
        }
        thread::sleep(GATHERING);
        if ioctl_fionread(&self.inotify).is_ok_and(|bytes| bytes > 0) {
            watches.extend(self.read_events()?);
        }
        let files = self.files.lock().ok()?;
        Some(watches.iter().filter_map(|it| Some(files.by_watch.get(it)?.0.clone())).collect())
    }

    /// Waits for events, and returns the watches of those that are writes.
    fn read_events(&self) -> Option<Vec<i32>> {
        let mut buffer = [MaybeUninit::uninit(); 1 << 16];
        let (mut events, mut watches) = (inotify::Reader::new(&self.inotify, &mut buffer), vec![]);
        loop {
            match events.next() {
                Ok(event) if event.events().contains(ReadFlags::MODIFY) => watches.push(event.wd()),
                Ok(_) | Err(Errno::INTR) => {}
                Err(_) => return None,
            }
            if events.is_buffer_empty() {
                return Some(watches);
            }
        }
    }
}
