//! Chooses the pages of a process that go to the file: those in memory that are its alone.
//!
//! A page that it shares with a fork stays, since it would come back as a copy.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;

use anyhow::{Context, ensure};
use nix::unistd::Pid;
use procfs::process::StatFlags;

use super::hazards;
use crate::process::inspect;

/// Bits of an entry in /proc/PID/pagemap.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE: u64 = 1 << 61;
const EXCLUSIVE: u64 = 1 << 56;

/// The `VmFlags` of memory that stays: what the app keeps off the disk (locked, not to be
/// dumped), a device's, hugetlbfs, sealed, shadow stacks, and memory with tags.
const KEPT_FLAGS: [&str; 10] = ["lo", "lf", "dd", "io", "pf", "mm", "ht", "sl", "ss", "mt"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span {
    pub start: u64,
    pub length: u64,
}

impl Span {
    pub fn end(self) -> u64 {
        self.start + self.length
    }

    fn between(start: u64, end: u64) -> Span {
        let length = end.saturating_sub(start);
        Span { start, length }
    }

    fn overlaps(self, other: Span) -> bool {
        self.start < other.end() && other.start < self.end()
    }
}

/// Adds a span to a list, as part of the last if it follows that.
pub fn append(spans: &mut Vec<Span>, span: Span) {
    match spans.last_mut() {
        Some(last) if last.end() == span.start => last.length += span.length,
        Some(_) | None => spans.push(span),
    }
}

/// Cuts `spans` into lists of at most so many bytes and so many spans.
pub fn batches(spans: &[Span], bytes: u64, count: usize) -> impl Iterator<Item = Vec<Span>> {
    let mut rest = spans.iter().copied().peekable();
    std::iter::from_fn(move || {
        let (mut batch, mut room) = (Vec::new(), bytes);
        while room > 0 && batch.len() < count {
            let Some(span) = rest.peek_mut() else { break };
            let (start, length) = (span.start, span.length.min(room));
            batch.push(Span { start, length });
            *span = Span::between(start + length, span.end());
            room -= length;
            rest.next_if(|span| span.length == 0);
        }
        (!batch.is_empty()).then_some(batch)
    })
}

/// An entry of /proc/PID/smaps.
#[derive(Debug)]
pub struct Mapping {
    pub span: Span,
    pub offset: u64,
    pub inode: u64,
    pub name: String,
    permissions: String,
    flags: String,
    has_anonymous_pages: bool,
}

impl Mapping {
    pub fn has_flag(&self, flag: &str) -> bool {
        self.flags.split_whitespace().any(|own| own == flag)
    }

    fn can_be_saved(&self) -> bool {
        // Elsewhere, code that is written from outside does not reach the instruction cache.
        let may_be_code = cfg!(target_arch = "x86_64") && self.permissions == "rwxp";
        (self.permissions == "rw-p" || may_be_code)
            && self.has_anonymous_pages
            && !self.flags.is_empty()
            && !KEPT_FLAGS.iter().any(|flag| self.has_flag(flag))
    }

    fn parse(header: &str) -> Option<Mapping> {
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let mut words = header.splitn(6, ' ');
        let (start, end) = words.next()?.split_once('-')?;
        Some(Mapping {
            span: Span::between(hex(start)?, hex(end)?),
            permissions: words.next()?.to_owned(),
            offset: hex(words.next()?)?,
            inode: words.nth(1)?.parse().ok()?,
            name: words.next().unwrap_or_default().trim().to_owned(),
            flags: String::new(),
            has_anonymous_pages: false,
        })
    }
}

/// The procfs crate drops the flags that it does not know, and those are the ones that matter.
fn read_mappings(smaps: impl BufRead) -> anyhow::Result<Vec<Mapping>> {
    let mut mappings: Vec<Mapping> = Vec::new();
    for line in smaps.split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        if !line.starts_with(|first: char| first.is_ascii_uppercase()) {
            mappings.push(Mapping::parse(&line).with_context(|| format!("bad line {line:?}"))?);
        } else if let (Some(mapping), Some(field)) = (mappings.last_mut(), line.split_once(':')) {
            match field {
                ("VmFlags", flags) => flags.clone_into(&mut mapping.flags),
                ("Anonymous", size) => mapping.has_anonymous_pages = size.trim() != "0 kB",
                _ => {}
            }
        }
    }
    Ok(mappings)
}

#[derive(Debug, Default)]
pub struct Saved {
    /// A page that is left out of the file reads as zeros later.
    pub anonymous: Vec<Span>,
    /// Changed pages of a mapped file. One that is left out reads as that file.
    pub file_backed: Vec<Span>,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub saved: Saved,
    /// The same pages in fewer spans, which also cover the holes between them.
    pub released: Vec<Span>,
    /// No page that stays lies between the last of `released` and the page being looked at.
    can_extend: bool,
}

impl Plan {
    pub fn bytes(&self) -> u64 {
        let spans = self.saved.anonymous.iter().chain(&self.saved.file_backed);
        spans.map(|span| span.length).sum()
    }

    fn add(&mut self, page: Span, entry: u64, is_anonymous: bool, kept: &[Span]) {
        if entry & (PRESENT | SWAPPED) == 0 && !kept.iter().any(|span| span.overlaps(page)) {
            return;
        }
        let is_own = entry & (PRESENT | SWAPPED | FILE | EXCLUSIVE) == PRESENT | EXCLUSIVE;
        if !is_own || kept.iter().any(|span| span.overlaps(page)) {
            self.can_extend = false;
            return;
        }
        match is_anonymous {
            true => append(&mut self.saved.anonymous, page),
            false => append(&mut self.saved.file_backed, page),
        }
        match self.released.last_mut() {
            Some(last) if self.can_extend && page.start - last.end() <= LONGEST_HOLE => {
                *last = Span::between(last.start, page.end());
            }
            Some(_) | None => self.released.push(page),
        }
        self.can_extend = true;
    }
}

/// Over a longer one, a second system call is cheaper.
const LONGEST_HOLE: u64 = 4 << 20;

/// For a seized process, by one of its threads. Fails if it is not safe to take any page away.
pub fn plan(thread: Pid, rseq_area: Option<u64>) -> anyhow::Result<Plan> {
    let open = |name| File::open(format!("/proc/{thread}/{name}"));
    let smaps = open("smaps").context("cannot list its memory")?;
    let mappings = read_mappings(BufReader::new(smaps)).context("cannot list its memory")?;
    hazards::check(thread, &mappings)?;
    let kept = kept_spans(thread, rseq_area)?;
    let pagemap = open("pagemap").context("cannot list its pages")?;
    let (page_size, mut plan) = (procfs::page_size(), Plan::default());
    let mut buffer = vec![0; 32 << 10];
    for mapping in mappings.iter().filter(|mapping| mapping.can_be_saved()) {
        plan.can_extend = false;
        let is_anonymous = mapping.inode == 0;
        let most = buffer.len() as u64 / 8 * page_size;
        for part in batches(&[mapping.span], most, 1).flatten() {
            let entries = &mut buffer[..(part.length / page_size * 8) as usize];
            (pagemap.read_exact_at(entries, part.start / page_size * 8))
                .context("cannot list its pages")?;
            for (index, entry) in entries.as_chunks().0.iter().enumerate() {
                let page = Span {
                    start: part.start + index as u64 * page_size,
                    length: page_size,
                };
                plan.add(page, u64::from_ne_bytes(*entry), is_anonymous, &kept);
            }
        }
    }
    Ok(plan)
}

/// What `ps` reads, and what the kernel writes to while the thread makes zso's calls.
fn kept_spans(thread: Pid, rseq_area: Option<u64>) -> anyhow::Result<Vec<Span>> {
    /// More than any `struct rseq` so far.
    const RSEQ_SIZE: u64 = 64;
    let stat = inspect::stat(thread).context("it has ended")?;
    // Until its `execve`, a child of zso has zso's own memory.
    let is_zso = stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0
        && inspect::stat(Pid::this()).is_none_or(|own| own.startstack == stat.startstack);
    ensure!(!is_zso, "it has not started its program yet");
    let ranges = [
        stat.arg_start.zip(stat.arg_end),
        stat.env_start.zip(stat.env_end),
        rseq_area.map(|area| (area, area + RSEQ_SIZE)),
    ];
    let ranges = ranges.into_iter().flatten();
    Ok(ranges
        .map(|(start, end)| Span::between(start, end))
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spans<const N: usize>(ranges: [(u64, u64); N]) -> Vec<Span> {
        ranges.map(|(start, end)| Span::between(start, end)).into()
    }

    #[test]
    fn a_release_covers_holes_but_no_page_that_is_not_saved() {
        const OWN: u64 = PRESENT | EXCLUSIVE;
        let entries = [
            OWN,
            0,
            OWN,
            PRESENT,
            OWN,
            SWAPPED,
            OWN,
            OWN | FILE,
            OWN,
            OWN,
            OWN,
        ];
        let mut plan = Plan::default();
        for (start, entry) in (0..).zip(entries) {
            plan.add(Span { start, length: 1 }, entry, true, &spans([(9, 10)]));
        }
        let saved = [(0, 1), (2, 3), (4, 5), (6, 7), (8, 9), (10, 11)];
        assert_eq!(plan.saved.anonymous, spans(saved));
        let released = [(0, 3), (4, 5), (6, 7), (8, 9), (10, 11)];
        assert_eq!(plan.released, spans(released));
    }

    #[test]
    fn batches_keep_to_both_limits_and_lose_nothing() {
        let all = spans([(0, 25), (30, 31), (40, 41), (50, 52)]);
        let expected = [
            spans([(0, 10)]),
            spans([(10, 20)]),
            spans([(20, 25), (30, 31)]),
            spans([(40, 41), (50, 52)]),
        ];
        assert_eq!(batches(&all, 10, 2).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn only_plain_private_memory_is_saved() {
        let can_be_saved = |permissions: &str, flags: &str| {
            let text = format!(
                "1000-3000 {permissions} 00000000 00:00 0      /a b\n\
                 Anonymous:   8 kB\nVmFlags: rd wr {flags} \n"
            );
            read_mappings(text.as_bytes()).unwrap()[0].can_be_saved()
        };
        assert!(can_be_saved("rw-p", "ac"));
        assert!(!can_be_saved("rw-s", "ac") && !can_be_saved("r--p", "ac"));
        for flag in ["lo", "dd", "ss", "mt", "ht", "io"] {
            assert!(!can_be_saved("rw-p", flag), "{flag}");
        }
    }
}
