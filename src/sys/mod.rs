//! The operating system: cgroups, /proc, hwloc and files on the node.

pub mod cgroup;
pub mod devices;
pub mod host;
pub mod hwloc;
pub mod pace;
pub mod stored;
pub mod threads;
