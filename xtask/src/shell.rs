//! `cargo xtask shell`: a guest to look around in.

use std::io::stdin;

use anyhow::Result;
use temper_rig::{Machine, Payload, Snapshot};

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long, default_value = "newest")]
    kernel: String,
    #[arg(long, default_value_t = 1)]
    sockets: usize,
    /// In each socket
    #[arg(long, default_value_t = 2)]
    cores: usize,
    /// In each core
    #[arg(long, default_value_t = 1)]
    threads: usize,
    /// Use the image that has PyTorch, ONNX Runtime and llama.cpp
    #[arg(long)]
    workloads: bool,
    /// Give each vCPU a thread of the host, in place of the lockstep emulator
    #[arg(long)]
    multi_threaded: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let new = if arguments.multi_threaded { Machine::multi_threaded } else { Machine::lockstep };
    let machine = Machine {
        sockets: arguments.sockets,
        image: if arguments.workloads { "workloads" } else { "rootfs" },
        ..new(&arguments.kernel, arguments.cores, arguments.threads)
    };
    Snapshot::booted(&machine, &Payload::of_this_build()?)?.run("shell", |guest| {
        println!("{}\nPress Enter to end the guest.", guest.ssh_command());
        stdin().read_line(&mut String::new())?;
        Ok(())
    })
}
