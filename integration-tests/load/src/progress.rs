//! The log by which the benchmark follows a workload. workloads/progress.py writes the same lines.

use std::{
    fs::File,
    io::{BufRead, BufReader, Seek, SeekFrom, Write},
    mem,
    time::Duration,
};

use anyhow::{Result, bail};
use rustix::time::{ClockId, clock_gettime};

const PATH: &str = "/run/load/progress";

/// Every process on the machine reads the same time from this.
pub fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

/// One line of the log. Its times are written in nanoseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Entry {
    pub ended: Duration,
    pub taken: Duration,
    pub on_accelerator: Duration,
    /// Quick loads log many units at once.
    pub units: u32,
    /// The unit is the first token of an answer. Its line has a fifth number.
    pub is_first_token: bool,
}

pub struct Log(File);

impl Log {
    pub fn open() -> Result<Self> {
        Ok(Self(File::options().create(true).append(true).open(PATH)?))
    }

    pub fn write(&self, entry: Entry) -> Result<()> {
        self.write_all([entry])
    }

    /// Writes the entries in one system call.
    pub fn write_all(&self, entries: impl IntoIterator<Item = Entry>) -> Result<()> {
        let mut lines = Vec::with_capacity(64);
        for entry in entries {
            let [ended, taken, accelerated] =
                [entry.ended, entry.taken, entry.on_accelerator].map(|time| time.as_nanos() as u64);
            let mark = if entry.is_first_token { " 1" } else { "" };
            writeln!(lines, "{ended} {taken} {accelerated} {}{mark}", entry.units)?;
        }
        Ok((&self.0).write_all(&lines)?)
    }

    /// Logs one unit, which began then and has just ended.
    pub fn write_since(&self, began: Duration) -> Result<()> {
        let ended = now();
        self.write(Entry {
            ended,
            taken: ended.saturating_sub(began),
            units: 1,
            ..Entry::default()
        })
    }

    /// Runs `step` for ever, and writes a line each time that it has run `units` times.
    pub fn repeat(&self, units: u32, mut step: impl FnMut() -> Result<()>) -> Result<()> {
        loop {
            let began = now();
            (0..units).try_for_each(|_| step())?;
            let ended = now();
            self.write(Entry { ended, taken: (ended - began) / units, units, ..Entry::default() })?;
        }
    }
}

pub struct Reader {
    file: BufReader<File>,
    line: String,
    /// It may have begun to read in the middle of a line, since a write appears page by page.
    is_at_first_line: bool,
}

impl Reader {
    pub fn from_now() -> Result<Self> {
        let mut file = BufReader::new(File::open(PATH)?);
        file.seek(SeekFrom::End(0))?;
        Ok(Self { file, line: String::new(), is_at_first_line: true })
    }

    /// Adds the entries that were written since the last call.
    pub fn read_into(&mut self, entries: &mut Vec<Entry>) -> Result<()> {
        // A line that is only partly written stays in the buffer for the next call.
        while self.file.read_line(&mut self.line)? > 0 && self.line.ends_with('\n') {
            if mem::take(&mut self.is_at_first_line) {
                self.line.clear();
                continue;
            }
            let mut numbers = self.line.split_ascii_whitespace().map(str::parse::<u64>);
            let [Some(Ok(ended)), Some(Ok(taken)), Some(Ok(accelerated)), Some(Ok(units))] =
                std::array::from_fn(|_| numbers.next())
            else {
                bail!("{PATH} has a broken line: {:?}", self.line);
            };
            let [ended, taken, on_accelerator] =
                [ended, taken, accelerated].map(Duration::from_nanos);
            entries.push(Entry {
                ended,
                taken,
                on_accelerator,
                units: units.try_into()?,
                is_first_token: numbers.next().is_some(),
            });
            self.line.clear();
        }
        Ok(())
    }
}
