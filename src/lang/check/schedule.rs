//! Gives the lines of `schedule` blocks their meaning. Whether a card can hold them is the planner's question.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::common::error::hint;
use crate::common::schedule::{Loop, Order, ScheduleOptions, Stages, TileShape};
use crate::lang::syntax::Report;
use crate::lang::syntax::ast::{File, Line, Span, Word};
use crate::{Error, Kernel, Schedule};

/// A mistake: where, what, and the fix.
type Checked<T> = Result<T, (Span, String, String)>;

const LARGE: u32 = 1 << 16;

/// The schedule of each of the `epilogues`.
pub fn blocks(file: &File, epilogues: &[&str], report: &mut Report) -> Vec<Schedule> {
    let mut schedules = vec![Schedule::default(); epilogues.len()];
    let owners: HashMap<_, _> = epilogues.iter().copied().zip(0..).collect();
    let broken: HashSet<_> = file.broken.iter().collect();
    for block in &file.schedules {
        let (Word { text: name, span }, lines) = (&block.epilogue, lines(&block.lines, report));
        let owner = owners.get(name.as_str()).copied();
        if owner.is_none() && !broken.contains(name) {
            let fix = if report.wants_hints() { hint(name, epilogues.iter().copied()) } else { String::new() };
            report.error(span.clone(), format!("there is no epilogue `{name}`"), fix);
        }
        match (block.kernel.as_ref().map(choice::<Kernel>).transpose(), owner) {
            (Err((span, message, fix)), _) => report.error(span, message, fix),
            (Ok(kernel), Some(owner)) => {
                if schedules[owner].blocks.insert(kernel, lines).is_some() {
                    report.error(span.clone(), "this schedule is defined twice", "merge the two blocks");
                }
            }
            (Ok(_), None) => {}
        }
    }
    schedules
}

pub fn lines(written: &[Line], report: &mut Report) -> ScheduleOptions {
    let (mut lines, mut seen) = (ScheduleOptions::default(), HashSet::new());
    for line in written {
        let Word { text: keyword, span } = &line.keyword;
        if let Err((span, message, fix)) = set(&mut lines, line) {
            report.error(span, message, fix);
        } else if !seen.insert(keyword) {
            report.error(span.clone(), format!("`{keyword}` is set twice"), "keep one of the lines");
        }
    }
    lines
}

fn set(lines: &mut ScheduleOptions, line: &Line) -> Checked<()> {
    let keyword = line.keyword.text.as_str();
    let malformed = |example: &str| {
        (line.span.clone(), format!("this is not a `{keyword}` line"), format!("write it like `{keyword} {example}`"))
    };
    let single = |example| if let [word] = &line.words[..] { Ok(word) } else { Err(malformed(example)) };
    match keyword {
        "tile" => match &line.words[..] {
            [rows, times, cols] if times.text == "x" => {
                if !matches!(cols.text.as_str(), "128" | "256") {
                    let fix = "a warpgroup holds 128 columns, so a tile has 128 (pingpong) or 256 (cooperative)";
                    return Err((
                        cols.span.clone(),
                        format!("a tile cannot have {} columns", cols.text),
                        fix.to_owned(),
                    ));
                }
                lines.tile = Some(TileShape { rows: whole(rows, 1..=LARGE)?, cols: whole(cols, 1..=LARGE)? });
            }
            _ => return Err(malformed("192 x 128")),
        },
        "backend" => lines.backend = Some(choice(single("portable")?)?),
        "heights" => lines.heights = Some(choice(single("fitted")?)?),
        "consumers" => lines.consumers = Some(choice(single("pingpong")?)?),
        "cluster" => lines.cluster = Some(whole(single("2")?, 1..=2)?),
        "stages" if is_auto(single("4")?)? => lines.stages = Some(Stages::Auto),
        "stages" => lines.stages = Some(Stages::Exactly(whole(single("4")?, 2..=8)?)),
        "buffers" => lines.buffers = Some(whole(single("3")?, 2..=8)?),
        "order" => lines.order = Some(order(line)?),
        "mix" => lines.mix = Some(choice(single("on")?)?),
        "claim" => lines.claim = Some(choice(single("dynamic")?)?),
        "spare" => lines.spare = Some(whole(single("8")?, 0..=LARGE)?),
        "reduce" => lines.reduce = Some(choice(single("slots")?)?),
        _ => {
            let fix = hint(keyword, ScheduleOptions::KEYWORDS.iter().copied());
            return Err((line.keyword.span.clone(), format!("a schedule has no line `{keyword}`"), fix));
        }
    }
    Ok(())
}

fn order(line: &Line) -> Checked<Order> {
    let wrong = |span: &Span, message: String| {
        Err((span.clone(), message, "write it like `order group, band 8, col, row`; `band` is optional".to_owned()))
    };
    let (mut order, mut words) = (Order { loops: Vec::new(), band: None }, line.words.iter());
    while let Some(word) = words.next() {
        let level = choice(word)?;
        if order.loops.contains(&level) {
            return wrong(&word.span, format!("the order has `{level}` twice"));
        }
        if level == Loop::Band {
            if order.loops.contains(&Loop::Row) {
                return wrong(&word.span, "`row` runs inside a band, so `band` must come before it".to_owned());
            }
            order.band = match words.next().filter(|size| size.text.parse::<Loop>().is_err()) {
                Some(size) if is_auto(size)? => None,
                Some(size) => Some(whole(size, 1..=LARGE)?),
                None => return wrong(&word.span, "`band` needs a number of row tiles, or `auto`".to_owned()),
            };
        }
        order.loops.push(level);
    }
    match [Loop::Group, Loop::Col, Loop::Row].into_iter().find(|level| !order.loops.contains(level)) {
        Some(missing) => wrong(&line.span, format!("the order lacks `{missing}`")),
        None => Ok(order),
    }
}

fn choice<T: FromStr<Err = Error>>(word: &Word) -> Checked<T> {
    word.text.parse().map_err(|error: Error| {
        let text = error.to_string();
        let (message, fix) = text.split_once("; ").unwrap_or((&text, ""));
        (word.span.clone(), message.to_owned(), fix.to_owned())
    })
}

fn is_auto(Word { text, span }: &Word) -> Checked<bool> {
    if text != "auto" && text.eq_ignore_ascii_case("auto") {
        return Err((span.clone(), format!("expected a number or `auto`, found `{text}`"), "write `auto`".to_owned()));
    }
    Ok(text == "auto")
}

fn whole(word: &Word, range: RangeInclusive<u32>) -> Checked<u32> {
    word.text.parse().ok().filter(|number| range.contains(number)).ok_or_else(|| {
        let message =
            format!("expected a whole number from {} to {}, found `{}`", range.start(), range.end(), word.text);
        (word.span.clone(), message, String::new())
    })
}
