//! The grammar of xinetd.conf(5): blocks of attributes, and includes.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::config::{Diagnostic, Error, quoted};
use crate::import::input::{IncludeStack, InputFile, Location};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operator {
    Set,
    Add,
    Remove,
}

pub struct Attribute {
    pub place: Location,
    /// In lower case.
    pub name: String,
    pub operator: Operator,
    pub values: Vec<String>,
}

pub struct Block {
    pub place: Location,
    pub name: String,
    pub attributes: Vec<Attribute>,
}

#[derive(Default)]
pub struct XinetdConfig {
    pub defaults: Vec<Attribute>,
    pub services: Vec<Block>,
}

pub fn is_directive(line: &str) -> bool {
    let keywords = ["service", "defaults", "include", "includedir"];
    !line.contains('=') && keywords.contains(&directive(line).0.as_str())
}

/// The keyword, what follows it, and whether the line ends in an opening brace.
fn directive(line: &str) -> (String, &str, bool) {
    let line = without_comment(line);
    let head = line.strip_suffix('{').map_or(line, str::trim_end);
    let (keyword, rest) = head.split_once(char::is_whitespace).unwrap_or((head, ""));
    (keyword.to_lowercase(), rest.trim(), head != line)
}

fn without_comment(line: &str) -> &str {
    let mut hashes = line.match_indices('#').map(|(at, _)| at);
    let end = hashes.find(|&at| line[..at].ends_with(char::is_whitespace));
    line[..end.unwrap_or(line.len())].trim()
}

impl XinetdConfig {
    pub fn add_file(
        &mut self,
        source: &InputFile,
        includes: &mut IncludeStack,
    ) -> Result<(), Error> {
        let mut lines = source.lines();
        while let Some((place, line)) = lines.next() {
            let (keyword, rest, is_open) = directive(line);
            match (keyword.as_str(), rest.split_whitespace().count()) {
                ("include", 1..) => self.include(&source.resolve(rest), &place, includes)?,
                ("includedir", 1..) => self.add_folder(&source.resolve(rest), &place, includes)?,
                ("defaults", 0) => self.defaults.extend(block(&place, is_open, &mut lines)?),
                ("service", 1) => self.services.push(Block {
                    attributes: block(&place, is_open, &mut lines)?,
                    name: rest.to_owned(),
                    place,
                }),
                _ => {
                    let expected = "service NAME, defaults, include FILE or includedir FOLDER";
                    let line = quoted(line.trim());
                    return Err(place.error(format!("expected {expected}, found {line}")));
                }
            }
        }
        Ok(())
    }

    fn include(
        &mut self,
        path: &Path,
        from: &Location,
        includes: &mut IncludeStack,
    ) -> Result<(), Error> {
        includes.include(path, from, |source, includes| {
            self.add_file(source, includes)
        })
    }

    pub fn add_folder(
        &mut self,
        path: &Path,
        from: &Location,
        includes: &mut IncludeStack,
    ) -> Result<(), Error> {
        let unreadable = |error| from.error(format!("cannot read {}: {error}", path.display()));
        includes.count(from)?;
        let mut files = Vec::new();
        for entry in fs::read_dir(path).map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            let name = entry.file_name();
            if name.as_bytes().contains(&b'.')
                || name.as_bytes().ends_with(b"~")
                || !entry.path().is_file()
            {
                includes.count(from)?;
            } else {
                files.push(entry.path());
            }
        }
        files.sort();
        (files.iter()).try_for_each(|file| self.include(file, from, includes))
    }
}

fn block<'a>(
    start: &Location,
    is_open: bool,
    lines: &mut impl Iterator<Item = (Location, &'a str)>,
) -> Result<Vec<Attribute>, Error> {
    if !is_open
        && lines
            .next()
            .is_none_or(|(_, line)| without_comment(line) != "{")
    {
        return Err(start.error("a line with only \"{\" must follow"));
    }
    let mut attributes = Vec::new();
    for (place, line) in lines {
        if without_comment(line) == "}" {
            return Ok(attributes);
        }
        attributes.push(attribute(place, line)?);
    }
    Err(start.error("the block is never closed with \"}\""))
}

fn attribute(place: Location, line: &str) -> Result<Attribute, Error> {
    let Some((left, right)) = line.split_once('=') else {
        let cause = format!(
            "expected NAME = VALUE or \"}}\", found {}",
            quoted(line.trim())
        );
        return Err(place.locate(Diagnostic::new(cause)));
    };
    let (name, operator) = match (left.strip_suffix('+'), left.strip_suffix('-')) {
        (Some(name), _) => (name, Operator::Add),
        (_, Some(name)) => (name, Operator::Remove),
        _ => (left, Operator::Set),
    };
    let name = name.trim().to_lowercase();
    // xinetd hands these on word for word, a "#" or a quote too.
    let values = match name.as_str() {
        "server_args" => right.split_whitespace().map(str::to_owned).collect(),
        _ => without_comment(right)
            .split_whitespace()
            .map(unquoted)
            .collect(),
    };
    Ok(Attribute {
        place,
        name: if name == "interface" {
            "bind".to_owned()
        } else {
            name
        },
        operator,
        values,
    })
}

fn unquoted(word: &str) -> String {
    let inner = word
        .strip_prefix('"')
        .and_then(|rest| rest.strip_suffix('"'));
    inner.unwrap_or(word).to_owned()
}
