//! The operator's configuration file. docs/configuration.md lists its keys.

pub mod annotations;
pub mod input;
pub mod profile;
pub mod rule;

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use wildmatch::WildMatch;

use self::{
    input::{
        BadInput, Fault, words,
        yaml::{self, Node},
    },
    profile::Catalog,
    rule::Rule,
};
use crate::model::{cpuset::CpuSet, millicores::Millicores, text::quoted, topology::Topology};

const DEFAULT_PATH: &str = "/etc/temper/config.yaml";
const VERSION: i64 = 1;
const KEYS: &[&str] = &[
    "version",
    "mode",
    "reservedCpus",
    "systemRequest",
    "trustedNamespaces",
    "rules",
    "bindMemory",
    "fallback",
    "metricsAddress",
    "sandboxedRuntimes",
];

words! {
    pub enum Mode {
        Full = "full",
        Tiers = "tiers",
        Observe = "observe",
    }
}

words! {
    /// How `low` and `background` pods are held back without sched_ext.
    pub enum FallbackMethod {
        Weight = "weight",
        Idle = "idle",
    }
}

#[derive(Clone, Debug)]
pub struct Config {
    pub mode: Mode,
    pub reserved_cpus: Option<CpuSet>,
    pub system_request: Millicores,
    pub trusted_namespaces: Vec<WildMatch>,
    pub rules: Vec<Rule>,
    pub bind_memory: bool,
    pub fallback: FallbackMethod,
    pub sandboxed_runtimes: Vec<WildMatch>,
    pub metrics_address: Option<SocketAddr>,
    /// Not from this file, but from a folder that changes on its own.
    pub profiles: Arc<Catalog>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            mode: Mode::Full,
            reserved_cpus: None,
            system_request: Millicores(500),
            trusted_namespaces: vec![WildMatch::new("*")],
            rules: Vec::new(),
            bind_memory: false,
            fallback: FallbackMethod::Weight,
            sandboxed_runtimes: ["kata*", "runsc*", "gvisor*"].map(WildMatch::new).into(),
            metrics_address: None,
            profiles: Arc::default(),
        }
    }
}

impl Config {
    /// The file to read: the one given, or the default one if it exists.
    pub fn locate(given: Option<PathBuf>) -> Option<PathBuf> {
        given.or_else(|| Some(PathBuf::from(DEFAULT_PATH)).filter(|path| path.exists()))
    }

    pub fn load(path: Option<&Path>, topology: &Topology) -> Result<Self, BadInput> {
        let Some(path) = path else {
            return Ok(Self::default());
        };
        input::read_file(path)
            .and_then(|text| Self::parse(&text, topology))
            .map_err(|fault| fault.within(path.display()))
    }

    pub fn parse(text: &str, topology: &Topology) -> Result<Self, Fault> {
        let default = Self::default();
        let documents = yaml::documents(text)?;
        let file = match documents.as_slice() {
            [] => return Ok(default),
            [file] => file,
            [_, second, ..] => return Err(second.fault("a second document; put every key in one")),
        };
        file.read("version", |node| node.check_version(VERSION))?;
        file.allow_only(KEYS)?;
        let patterns = |node: &Node| Ok(node.texts()?.into_iter().map(WildMatch::new).collect());
        let rules = |node: &Node| node.list()?.iter().map(Rule::read).collect();
        Ok(Self {
            mode: file.read("mode", Node::word)?.unwrap_or(default.mode),
            reserved_cpus: file.read("reservedCpus", |node| read_reserved(node, topology))?,
            system_request: file
                .read("systemRequest", Node::parse)?
                .unwrap_or(default.system_request),
            trusted_namespaces: file
                .read("trustedNamespaces", patterns)?
                .unwrap_or(default.trusted_namespaces),
            rules: file.read("rules", rules)?.unwrap_or_default(),
            bind_memory: file.read("bindMemory", Node::word)?.unwrap_or(default.bind_memory),
            fallback: file.read("fallback", Node::word)?.unwrap_or(default.fallback),
            metrics_address: file.read("metricsAddress", read_address)?,
            sandboxed_runtimes: file
                .read("sandboxedRuntimes", patterns)?
                .unwrap_or(default.sandboxed_runtimes),
            profiles: default.profiles,
        })
    }

    /// Falls back on the first core when every configured CPU has gone offline.
    pub fn reserved_on(&self, topology: &Topology) -> CpuSet {
        let configured = self.reserved_cpus.as_ref().filter(|cpus| cpus.overlaps(topology.cpus()));
        CpuSet::union(configured.or(topology.cores().first().map(|core| &core.cpus)))
    }

    pub fn trusts(&self, namespace: &str) -> bool {
        namespace == "kube-system"
            || self.trusted_namespaces.iter().any(|pattern| pattern.matches(namespace))
    }
}

fn read_address(node: &Node) -> Result<SocketAddr, Fault> {
    node.parse_with(|text| {
        let text = text.trim();
        let whole = if text.starts_with(':') { format!("0.0.0.0{text}") } else { text.into() };
        whole.parse().map_err(|_| {
            format!(
                "{} is not an IP address and a port; write it as 127.0.0.1:9477 or :9477",
                quoted(text)
            )
        })
    })
}

fn read_reserved(node: &Node, topology: &Topology) -> Result<CpuSet, Fault> {
    let cpus: CpuSet = node.texts()?.join(",").parse().map_err(|problem| node.fault(problem))?;
    let (missing, online) = (&cpus - topology.cpus(), topology.cpus());
    if cpus.is_empty() {
        Err(node.fault("one CPU at least must stay shared; name it, or remove the key"))
    } else if !missing.is_empty() {
        Err(node.fault(format!("the machine has no online CPU {missing}; choose from {online}")))
    } else {
        Ok(cpus)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{cpuset::cpus, topology::uniform};

    fn parse(text: &str) -> Result<Config, Fault> {
        Config::parse(text, &uniform(4, 2))
    }

    #[test]
    fn empty_files_give_the_defaults() {
        for text in ["", "# nothing\n", "---\n---\n", "{}", "mode:\n"] {
            assert_eq!(parse(text).unwrap().reserved_on(&uniform(4, 2)), cpus("0-1"), "{text:?}");
        }
    }

    #[test]
    fn values_are_read_as_people_write_them() {
        let config = parse("---\n---\nmode: Tiers\nreservedCpus: [0, 4-5]\nsystemRequest: 0.25\nbindMemory: 'True'\ntrustedNamespaces: ml-*\n").unwrap();
        assert_eq!(config.mode, Mode::Tiers);
        assert_eq!(config.reserved_cpus, Some(cpus("0,4-5")));
        assert_eq!(config.system_request, Millicores(250));
        assert!(config.bind_memory);
        assert!(config.trusts("ml-prod") && config.trusts("kube-system") && !config.trusts("web"));
    }

    #[test]
    fn faults_name_the_line_and_the_fix() {
        let cases = [
            ("mode: full\nreservedCPUs: 0", 2, "did you mean \"reservedCpus\""),
            ("\nmode: fast", 2, "full, tiers, observe"),
            ("reservedCpus: 7-9", 1, "no online CPU 8-9; choose from 0-7"),
            ("reservedCpus: ''", 1, "remove the key"),
            ("systemRequest: lots", 1, "500m"),
            ("version: 2\nnewKey: 1", 1, "upgrade"),
            ("mode: full\n---\nmode: tiers", 3, "second document"),
            ("mode: full\nmode: tiers", 2, "mode"),
            ("rules:\n- match: {namespace: a}\n  set:\n    teir: low", 4, "did you mean \"tier\""),
            ("rules:\n- match: {namespace: a}", 2, "sets nothing"),
            ("mode:\u{a0}full\nrules: []", 1, "no-break space"),
            ("rules:\n- match:\n  set: {tier: low}", 2, "match has no value"),
            ("mode: full\nrules: [\n", 2, "fix the YAML"),
        ];
        for (text, line, fix) in cases {
            let fault = parse(text).unwrap_err();
            assert!(fault.line == Some(line) && fault.problem.contains(fix), "{text:?}: {fault:?}");
        }
    }

    #[test]
    fn the_pool_survives_its_reserved_cpus_going_offline() {
        assert_eq!(parse("reservedCpus: 6-7").unwrap().reserved_on(&uniform(2, 2)), cpus("0-1"));
    }
}
