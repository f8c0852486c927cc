//! Which runtime the mock plays. Tests write their messages as containerd would send them, and the
//! CRI-O personality rewrites each on its way.
//!
//! Its shapes are those that CRI-O 1.36 was seen to send, with crun and the systemd driver.

use std::env;

use protobuf::CodedInputStream;

use crate::mock::{at, field, number};

/// With the value `cri-o`, every test that names no personality gets CRI-O's.
pub const VARIABLE: &str = "TEMPER_MOCK_RUNTIME";

const UNKNOWN: u64 = 0;
const CREATED: u64 = 1;

#[derive(Clone, Copy, PartialEq)]
pub enum Personality {
    Containerd,
    CriO,
}

impl Personality {
    pub fn from_environment() -> Self {
        if env::var(VARIABLE).is_ok_and(|it| it == "cri-o") { Self::CriO } else { Self::Containerd }
    }

    /// The fields of Configure.
    pub fn introduction(self) -> Vec<u8> {
        match self {
            Self::Containerd => field(2, "mock"),
            Self::CriO => [field(2, "cri-o"), field(3, "1.36.3")].concat(),
        }
    }

    /// A request as this runtime would send it. One that is malformed on purpose stays as it is.
    pub fn rewrite(self, method: &str, payload: &[u8]) -> Vec<u8> {
        let has_containers = !["Configure", "StateChange"].contains(&method);
        let rewritten = (self == Self::CriO && has_containers).then(|| as_crio(method, payload));
        rewritten.flatten().unwrap_or_else(|| payload.to_vec())
    }
}

/// Replaces each length-delimited field by what `change` makes of its number and content.
fn map_fields(
    message: &[u8],
    mut change: impl FnMut(u32, &[u8]) -> Option<Vec<u8>>,
) -> Option<Vec<u8>> {
    let (mut input, mut output) = (CodedInputStream::from_bytes(message), Vec::new());
    while let Some(tag) = input.read_raw_tag_or_eof().ok()? {
        output.extend(match tag & 7 {
            2 => change(tag >> 3, &input.read_bytes().ok()?)?,
            _ => number(tag >> 3, input.read_uint64().ok()?),
        });
    }
    Some(output)
}

fn last_text(message: &[u8], path: &[u32]) -> String {
    String::from_utf8_lossy(&at(message, path).pop().unwrap_or_default()).into_owned()
}

/// A container follows its pod in every message that the tests build.
fn as_crio(method: &str, payload: &[u8]) -> Option<Vec<u8>> {
    let mut slice = String::new();
    map_fields(payload, |place, content| {
        let content = match place {
            1 => {
                // A pod's cgroup is a bare slice name.
                slice = last_text(content, &[8, 3]).trim_matches('/').replace('/', "-") + ".slice";
                with_linux_field(content, 8, field(3, &slice))?
            }
            2 => container_as_crio(method, content, &slice)?,
            _ => content.to_vec(),
        };
        Some(field(place, content))
    })
}

/// Of two fields with one number, the later counts.
fn with_linux_field(message: &[u8], linux: u32, extra: Vec<u8>) -> Option<Vec<u8>> {
    map_fields(message, |place, content| {
        Some(field(place, if place == linux { [content, &extra].concat() } else { content.into() }))
    })
}

fn container_as_crio(method: &str, container: &[u8], slice: &str) -> Option<Vec<u8>> {
    let cgroup = format!("{slice}:crio:{}", last_text(container, &[1]));
    let annotation = |key: &str, value: &[u8]| field(6, [field(1, key), field(2, value)].concat());
    let container = with_linux_field(container, 11, field(5, cgroup))?;
    // The image is only in an annotation.
    let container = map_fields(&container, |place, content| match place {
        22 => Some(annotation("io.kubernetes.cri-o.ImageName", &at(content, &[1]).concat())),
        _ => Some(field(place, content)),
    })?;
    let state = match method {
        "CreateContainer" => number(4, UNKNOWN),
        "PostCreateContainer" | "StartContainer" | "PostStartContainer" => number(4, CREATED),
        _ => Vec::new(),
    };
    Some([container, state].concat())
}
