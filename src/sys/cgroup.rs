//! Finding, reading and writing cgroups (v2). Functions take the folder, so tests need no privilege.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
};

use crate::model::{
    container::Qos,
    counters::{Pressure, Throttling},
    cpuset::CpuSet,
    millicores::Limit,
};

pub const ROOT: &str = "/sys/fs/cgroup";
const CPUSET: &str = "cpuset.cpus";
/// Where crun runs the process, and sets its cpuset.
const CRUN_CHILD: &str = "container";

/// The kernel's number for a cgroup, which is its folder's inode.
pub type CgroupId = u64;

pub fn folder(path: &Path) -> PathBuf {
    Path::new(ROOT).join(path)
}

pub fn is_v2(root: &Path) -> bool {
    root.join("cgroup.controllers").exists()
}

/// Turns an OCI `cgroupsPath` into a path below the root: either a path already, or systemd's
/// `slice:prefix:name`.
pub fn relative_path(oci: &str) -> Option<PathBuf> {
    let path = match *oci.split(':').collect::<Vec<_>>() {
        [slice, prefix, name] if !oci.starts_with('/') => {
            let slice = if slice.is_empty() { "system.slice" } else { slice };
            let unit = match (prefix, name.ends_with(".slice")) {
                (_, true) => name.to_owned(),
                ("", _) => format!("{name}.scope"),
                _ => format!("{prefix}-{name}.scope"),
            };
            expand_slice(slice)?.join(unit)
        }
        _ => oci.trim_start_matches('/').into(),
    };
    let stays_below = path.components().all(|part| matches!(part, Component::Normal(_)));
    (stays_below && path.file_name().is_some()).then_some(path)
}

/// `a-b.slice` lives in `a.slice`.
fn expand_slice(slice: &str) -> Option<PathBuf> {
    let name = slice.strip_suffix(".slice")?;
    if name == "-" {
        return Some(PathBuf::new());
    }
    let ends = name.match_indices('-').map(|(end, _)| end).chain([name.len()]);
    Some(ends.map(|end| format!("{}.slice", &name[..end])).collect())
}

/// The kubelet puts the class in the pod's cgroup path, with either driver.
pub fn qos_of(pod_cgroup: &str) -> Qos {
    let has = |word| pod_cgroup.split(['/', '-', '.']).any(|part| part == word);
    if has("besteffort") {
        Qos::BestEffort
    } else if has("burstable") {
        Qos::Burstable
    } else {
        Qos::Guaranteed
    }
}

pub fn id(folder: &Path) -> Option<CgroupId> {
    Some(fs::metadata(folder).ok()?.ino())
}

pub fn limit(folder: &Path) -> Option<Limit> {
    let text = fs::read_to_string(folder.join("cpu.max")).ok()?;
    let (quota, period) = text.trim().split_once(' ')?;
    Limit::new(quota.parse().ok()?, period.parse().ok()?)
}

fn own_cpuset(folder: &Path) -> Option<CpuSet> {
    fs::read_to_string(folder.join(CPUSET)).ok()?.parse().ok()
}

/// Empty if it has none, and None if the cgroup is not there.
pub fn cpuset(folder: &Path) -> Option<CpuSet> {
    let child = own_cpuset(&folder.join(CRUN_CHILD));
    child.filter(|cpus| !cpus.is_empty()).or_else(|| own_cpuset(folder))
}

pub fn set_cpuset(folder: &Path, cpus: &CpuSet) -> io::Result<()> {
    let child = folder.join(CRUN_CHILD);
    let child_has_one = own_cpuset(&child).is_some_and(|cpus| !cpus.is_empty());
    [folder].into_iter().chain(child_has_one.then_some(&*child)).try_for_each(|folder| {
        let mut file = fs::File::options().write(true).truncate(true).open(folder.join(CPUSET))?;
        io::Write::write_all(&mut file, cpus.to_string().as_bytes())
    })
}

/// Its CPU time in nanoseconds, and the default scheduler's throttling.
pub fn cpu_stat(folder: &Path) -> Option<(u64, Throttling)> {
    let text = fs::read_to_string(folder.join("cpu.stat")).ok()?;
    let field = |name: &str| {
        text.lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse::<u64>().ok())
    };
    let throttling = Throttling {
        periods: field("nr_periods").unwrap_or(0),
        throttled_periods: field("nr_throttled").unwrap_or(0),
        throttled_ns: field("throttled_usec").unwrap_or(0).saturating_mul(1000),
    };
    Some((field("usage_usec")?.saturating_mul(1000), throttling))
}

pub fn pressure(folder: &Path) -> Option<Pressure> {
    let text = fs::read_to_string(folder.join("cpu.pressure")).ok()?;
    let field = |start: &str| {
        text.lines().find_map(|line| line.strip_prefix(start)?.split(' ').next()?.parse().ok())
    };
    Some(Pressure { some: field("some avg10=")?, full: field("full avg10=") })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_drivers_paths_are_understood() {
        let cases = [
            ("/kubepods/burstable/pod1/abc", "kubepods/burstable/pod1/abc"),
            (
                "kubepods-burstable-pod1_2.slice:cri-containerd:abc",
                "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1_2.slice/cri-containerd-abc.scope",
            ),
            (":crio:abc", "system.slice/crio-abc.scope"),
            ("-.slice::abc", "abc.scope"),
        ];
        for (oci, path) in cases {
            assert_eq!(relative_path(oci), Some(path.into()));
        }
    }

    #[test]
    fn a_cpuset_is_written_where_crun_keeps_it_too_and_never_creates_a_file() {
        let folder = tempfile::tempdir().unwrap();
        let (scope, cpus) = (folder.path(), crate::model::cpuset::cpus("2-3"));
        assert!(set_cpuset(scope, &cpus).is_err());
        fs::create_dir(scope.join(CRUN_CHILD)).unwrap();
        for folder in [scope, &scope.join(CRUN_CHILD)] {
            fs::write(folder.join(CPUSET), "0-1,4-7").unwrap();
        }
        set_cpuset(scope, &cpus).unwrap();
        assert_eq!([own_cpuset(scope), cpuset(scope)], [Some(cpus.clone()), Some(cpus)]);
    }

    #[test]
    fn no_path_reaches_the_root_or_leaves_it() {
        for oci in ["", "/", "/a/../../etc", "x.slice::/etc/passwd", "noslice:a:b"] {
            assert_eq!(relative_path(oci), None, "{oci}");
        }
    }

    #[test]
    fn the_class_is_read_from_either_drivers_parent() {
        assert_eq!(qos_of("/kubepods/besteffort/pod1"), Qos::BestEffort);
        assert_eq!(
            qos_of("/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1.slice"),
            Qos::Burstable
        );
        assert_eq!(qos_of("kubepods-pod1.slice"), Qos::Guaranteed);
    }
}
