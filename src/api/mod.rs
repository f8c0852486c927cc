//! The admin socket and the metrics port: the server, its client and what they exchange.

pub mod client;
pub mod metrics;
pub mod server;
pub mod status;

pub use client::Client;
pub use server::{Api, Server};
pub use status::{ContainerReport, NodeStatus, PlanReport, Pools, Status};
