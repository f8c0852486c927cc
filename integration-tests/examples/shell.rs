//! Boots a guest and keeps it up, for looking around: `cargo run --example shell -- --help`.

use std::io::stdin;

use anyhow::Result;
use clap::Parser;
use temper_rig::{Machine, with_retries};

#[derive(Parser)]
struct Arguments {
    #[arg(long, default_value = "newest")]
    kernel: String,
    #[arg(long, default_value_t = 2)]
    cores: usize,
    #[arg(long, default_value_t = 1)]
    threads: usize,
}

fn main() -> Result<()> {
    let Arguments { kernel, cores, threads } = Arguments::parse();
    with_retries(&mut None, &Machine::new(&kernel, cores, threads), "shell", |guest| {
        println!("{}\nPress Enter to end the guest.", guest.ssh_command());
        stdin().read_line(&mut String::new())?;
        Ok(())
    })
}
