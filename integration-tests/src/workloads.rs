//! The real programs of the `workloads` image.

use anyhow::Result;

use crate::Guest;

const SCRIPTS: &str = "/usr/local/share/workloads";

/// Gives the command that runs a script from guest/payload/workloads.
pub fn python(script_and_arguments: &str) -> String {
    format!("/usr/bin/python3 {SCRIPTS}/{script_and_arguments}")
}

impl Guest {
    /// Generates a small model for llama.cpp unless it exists, and gives its path.
    pub fn tiny_llama(&self) -> Result<String> {
        let model = String::from("/usr/local/share/tiny.gguf");
        self.sh(&format!("[ -e {model} ] || {} {model}", python("tiny_llama.py")))?;
        Ok(model)
    }

    /// Waits until the workload in that cgroup has warmed up, which takes minutes under emulation.
    pub fn await_progress(&self, cgroup: &str) -> Result<()> {
        let alive = format!("grep -q . {cgroup}/cgroup.procs");
        self.sh(&format!("until [ -s /run/load/progress ]; do {alive}; sleep 0.2; done")).map(drop)
    }
}
