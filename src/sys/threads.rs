//! A container's threads, as /proc shows them under any scheduler.

use std::{fs, io::Read, path::Path};

use rustix::{param::clock_ticks_per_second, process::Pid, thread::sched_getaffinity};

use crate::model::{
    cpuset::CpuSet,
    thread::{Thread, Tid},
};

/// What a tenant can make the plugin read.
const MAX_THREADS: usize = 4096;
const MAX_CGROUPS: usize = 64;
const MAX_MAPS_BYTES: u64 = 4 << 20;

/// Includes child cgroups, which is where crun puts the process.
pub fn in_cgroup(folder: &Path) -> Vec<Thread> {
    let (mut folders, mut tids) = (vec![folder.to_owned()], Vec::new());
    for _ in 0..MAX_CGROUPS {
        let Some(folder) = folders.pop() else { break };
        let listed = fs::read_to_string(folder.join("cgroup.threads")).unwrap_or_default();
        tids.extend(listed.lines().filter_map(|tid| tid.parse::<Tid>().ok()));
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders.extend(children.take(MAX_CGROUPS).map(|entry| entry.path()));
    }
    tids.sort_unstable();
    tids.dedup();
    tids.into_iter().take(MAX_THREADS).filter_map(read).collect()
}

/// One system call fewer than a read to the end, which adds up over thousands of threads.
fn small_file(tid: Tid, name: &str) -> Option<String> {
    let mut bytes = [0; 1024];
    let length =
        fs::File::open(format!("/proc/{tid}/task/{tid}/{name}")).ok()?.read(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes[..length]).into_owned())
}

fn read(tid: Tid) -> Option<Thread> {
    let mut thread = glance_at(tid)?;
    let precise = small_file(tid, "schedstat").unwrap_or_default();
    let precise: Vec<u64> = precise.split_whitespace().filter_map(|n| n.parse().ok()).collect();
    if let [ran_ns @ (1..), waited_ns, runs] = precise[..] {
        thread = Thread { ran_ns, waited_ns, runs, ..thread };
    }
    Some(thread)
}

/// Without its waits, and with its CPU time only in ticks.
pub fn glance_at(tid: Tid) -> Option<Thread> {
    parse_stat(tid, &small_file(tid, "stat")?)
}

/// A name can hold anything, so only the last bracket ends it.
fn parse_stat(tid: Tid, stat: &str) -> Option<Thread> {
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
    let fields: Vec<&str> = rest.split(' ').collect();
    let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
    Some(Thread {
        tid,
        parent: number(1)? as Tid,
        name: name.into(),
        started: number(19)?,
        is_runnable: *fields.first()? == "R",
        last_cpu: number(36)? as usize,
        ran_ns: (number(11)? + number(12)?) * (1_000_000_000 / clock_ticks_per_second().max(1)),
        ..Thread::default()
    })
}

/// Empty once it has gone.
pub fn affinity(tid: Tid) -> CpuSet {
    let mask = Pid::from_raw(tid).and_then(|pid| sched_getaffinity(Some(pid)).ok());
    let cpus = 0..rustix::thread::CpuSet::MAX_CPU;
    mask.map(|mask| cpus.filter(|&cpu| mask.is_set(cpu)).collect()).unwrap_or_default()
}

/// The files that its process has mapped, one a line among other things.
pub fn mappings(tid: Tid) -> String {
    let mut bytes = Vec::new();
    if let Ok(file) = fs::File::open(format!("/proc/{tid}/maps")) {
        let _ = file.take(MAX_MAPS_BYTES).read_to_end(&mut bytes);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_forge_the_fields_after_it() {
        let name = b") Z 1 \n\xff(";
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("child")).unwrap();
        let read_self = || {
            fs::write("/proc/thread-self/comm", name).unwrap();
            let tid = rustix::thread::gettid().as_raw_pid();
            fs::write(folder.path().join("child/cgroup.threads"), format!("0\n{tid}\n")).unwrap();
            in_cgroup(folder.path())
        };
        let found = std::thread::scope(|scope| scope.spawn(read_self).join().unwrap());
        assert_eq!(found.len(), 1);
        assert_eq!((found[0].name.as_str(), found[0].is_runnable), (") Z 1 \n\u{fffd}(", true));
        assert_eq!(found[0].parent, std::os::unix::process::parent_id() as Tid);
    }

    #[test]
    fn a_flood_of_threads_is_read_only_up_to_the_limit() {
        let folder = tempfile::tempdir().unwrap();
        let own = std::process::id();
        let found_after = |gone: usize| {
            let listed: String = (1..=gone).map(|tid| format!("-{tid}\n")).collect();
            fs::write(folder.path().join("cgroup.threads"), format!("{listed}{own}\n")).unwrap();
            in_cgroup(folder.path()).len()
        };
        assert_eq!([MAX_THREADS - 1, MAX_THREADS, 1_000_000].map(found_after), [1, 0, 0]);
    }
}
