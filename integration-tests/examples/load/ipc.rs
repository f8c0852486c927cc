//! Loads made of wake-ups.

use std::{
    io::{Read, Write, pipe},
    os::unix::net::{UnixListener, UnixStream},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use crate::{burn::compute, on_threads, print};

const SERVER: &str = "/run/load/server";
const GROUPS: usize = 2;
const GROUP_SIZE: usize = 10;

/// How many times a second `step` ran.
fn rate(duration: Duration, mut step: impl FnMut() -> std::io::Result<()>) -> Result<f64> {
    let began = Instant::now();
    let mut steps = 0.0;
    while began.elapsed() < duration {
        step()?;
        steps += 1.0;
    }
    Ok(steps / began.elapsed().as_secs_f64())
}

fn echo(mut from: impl Read, mut to: impl Write, work: Duration) -> std::io::Result<()> {
    loop {
        from.read_exact(&mut [0])?;
        if !work.is_zero() {
            compute(work);
        }
        to.write_all(&[0])?;
    }
}

pub fn ping_pong(duration: Duration) -> Result<()> {
    let ((far_in, mut near_out), (mut near_in, far_out)) = (pipe()?, pipe()?);
    thread::spawn(move || echo(far_in, far_out, Duration::ZERO));
    print([rate(duration, || {
        near_out.write_all(&[0]).and_then(|()| near_in.read_exact(&mut [0]))
    })?]);
    Ok(())
}

pub fn messages(duration: Duration) -> Result<()> {
    let mut inboxes = Vec::new();
    for _ in 0..GROUPS * GROUP_SIZE {
        let (inbox, mut reader) = UnixStream::pair()?;
        thread::spawn(move || while reader.read_exact(&mut [0; 100]).is_ok() {});
        inboxes.push(inbox);
    }
    let rounds = on_threads(inboxes.len(), |sender| {
        let group = &inboxes[sender / GROUP_SIZE * GROUP_SIZE..][..GROUP_SIZE];
        rate(duration, || group.iter().try_for_each(|mut inbox| inbox.write_all(&[0; 100])))
    })?;
    print([rounds.iter().sum::<f64>() * GROUP_SIZE as f64]);
    Ok(())
}

pub fn serve() -> Result<()> {
    let _ = std::fs::remove_file(SERVER);
    for client in UnixListener::bind(SERVER)?.incoming() {
        let client = client?;
        thread::spawn(move || echo(&client, &client, Duration::from_micros(100)));
    }
    Ok(())
}

/// Half of the threads never ask, so the CPUs stay full while the others wait for the server.
pub fn ask(duration: Duration, threads: usize) -> Result<()> {
    let rates = on_threads(threads, |index| {
        let asks = index % 2 == 0;
        let mut server = UnixStream::connect(SERVER)?;
        let rate = rate(duration, || {
            compute(Duration::from_millis(5));
            if asks {
                server.write_all(&[0]).and_then(|()| server.read_exact(&mut [0]))
            } else {
                Ok(())
            }
        })?;
        Ok(if asks { rate } else { 0.0 })
    })?;
    print([rates.iter().sum::<f64>()]);
    Ok(())
}
