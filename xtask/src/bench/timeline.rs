//! Adds up, from an ftrace text, how long each thread ran and waited.

use std::collections::HashMap;

use super::shape::Cores;

type ThreadId = u32;
const IDLE_TASK: ThreadId = 0;

/// Times are in seconds.
#[derive(Debug, Default, PartialEq)]
pub struct Thread {
    pub name: String,
    pub alone: f64,
    pub beside_sibling: f64,
    pub waiting: f64,
    pub migrations: u32,
}

impl Thread {
    pub fn runnable(&self) -> f64 {
        self.alone + self.beside_sibling + self.waiting
    }
}

#[derive(Default)]
pub struct Timeline {
    pub seconds: f64,
    pub threads: HashMap<ThreadId, Thread>,
}

struct Event<'a> {
    /// The thread that was running.
    current: ThreadId,
    cpu: usize,
    time: f64,
    kind: &'a str,
    fields: &'a str,
}

impl<'a> Event<'a> {
    /// From a line such as `name-7 (   7) [002] d..2. 12.000300: sched_switch: prev_comm=...`.
    fn parse(line: &'a str) -> Option<Self> {
        let (task, rest) = line.split_once(") [")?;
        let (cpu, rest) = rest.split_once("] ")?;
        let mut parts = rest.splitn(3, ": ");
        Some(Self {
            current: task.rsplit_once('(')?.0.rsplit_once('-')?.1.trim().parse().ok()?,
            cpu: cpu.parse().ok()?,
            time: parts.next()?.rsplit(' ').next()?.parse().ok()?,
            kind: parts.next()?,
            fields: parts.next()?,
        })
    }

    fn field(&self, key: &str) -> Option<&'a str> {
        self.fields.split(' ').find_map(|field| field.strip_prefix(key)?.strip_prefix('='))
    }

    fn thread(&self, key: &str) -> Option<ThreadId> {
        self.field(key)?.parse().ok()
    }
}

impl Timeline {
    pub fn of(trace: &str, cores: &Cores) -> Option<Self> {
        let events: Vec<_> = trace.lines().filter_map(Event::parse).collect();
        let mut now = events.first()?.time;
        let mut timeline = Self { seconds: events.last()?.time - now, ..Self::default() };
        // What a CPU runs at the start shows only at its first event.
        let mut running: HashMap<_, _> =
            events.iter().rev().map(|it| (it.cpu, it.current)).collect();
        let mut waiting_since = HashMap::new();
        for event in &events {
            timeline.charge_running(cores, &running, event.time - now);
            now = event.time;
            match (event.kind, event.thread("pid")) {
                ("sched_waking" | "sched_wakeup_new", Some(id)) => {
                    waiting_since.entry(id).or_insert(now);
                }
                ("sched_migrate_task", Some(id)) => {
                    timeline.threads.entry(id).or_default().migrations += 1
                }
                ("sched_switch", _) => {
                    let (previous, next) = (event.thread("prev_pid")?, event.thread("next_pid")?);
                    match event.field("prev_state")?.starts_with('R') {
                        true => waiting_since.insert(previous, now),
                        false => waiting_since.remove(&previous),
                    };
                    let thread = timeline.threads.entry(next).or_default();
                    thread.waiting += waiting_since.remove(&next).map_or(0.0, |since| now - since);
                    for (id, key) in [(previous, "prev_comm"), (next, "next_comm")] {
                        timeline.threads.entry(id).or_default().name = event.field(key)?.into();
                    }
                    running.insert(event.cpu, next);
                }
                _ => {}
            }
        }
        for (id, since) in
            waiting_since.into_iter().filter(|(id, _)| !running.values().any(|it| it == id))
        {
            timeline.threads.entry(id).or_default().waiting += now - since;
        }
        Some(timeline)
    }

    fn charge_running(&mut self, cores: &Cores, running: &HashMap<usize, ThreadId>, seconds: f64) {
        for core in &cores.0 {
            let busy =
                || core.iter().filter_map(|cpu| running.get(cpu)).filter(|&&id| id != IDLE_TASK);
            for &id in busy() {
                let thread = self.threads.entry(id).or_default();
                *if busy().count() > 1 { &mut thread.beside_sibling } else { &mut thread.alone } +=
                    seconds;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRACE: &str = "# tracer: nop
 <idle>-0 (-------) [001] d..2. 10.000000: sched_waking: comm=hot-one pid=7 prio=120 target_cpu=000
 noise-9 (      9) [000] d..2. 11.000000: sched_switch: prev_comm=noise prev_pid=9 prev_prio=120 prev_state=R+ ==> next_comm=hot-one next_pid=7 next_prio=120
 <idle>-0 (-------) [001] d..2. 13.000000: sched_migrate_task: comm=noise pid=9 prio=120 orig_cpu=0 dest_cpu=1
 <idle>-0 (-------) [001] d..2. 13.000000: sched_switch: prev_comm=swapper/1 prev_pid=0 prev_prio=120 prev_state=R ==> next_comm=noise next_pid=9 next_prio=120
 hot-one-7 (      7) [000] d..2. 17.000000: sched_switch: prev_comm=hot-one prev_pid=7 prev_prio=120 prev_state=S ==> next_comm=swapper/0 next_pid=0 next_prio=120
 <idle>-0 (-------) [000] d..2. 18.000000: cpu_idle: state=1 cpu_id=0";

    #[test]
    fn time_is_split_by_what_the_thread_and_its_sibling_did() {
        let timeline = Timeline::of(TRACE, &Cores(vec![vec![0, 1]])).unwrap();
        let thread = |name: &str, alone, waiting, migrations| Thread {
            name: name.into(),
            alone,
            beside_sibling: 4.0,
            waiting,
            migrations,
        };
        assert_eq!(timeline.seconds, 8.0);
        assert_eq!(timeline.threads[&7], thread("hot-one", 2.0, 1.0, 0));
        assert_eq!(timeline.threads[&9], thread("noise", 2.0, 2.0, 1));
    }
}
