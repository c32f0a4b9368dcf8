//! Finds out whether a command line needs a shell, by the token rules of POSIX sh. It expands
//! nothing. A line that it is unsure of is `Compound`, and goes to the shell unchanged.

use std::iter::Peekable;
use std::str::CharIndices;

/// Keywords, and builtins that have no program of the same name and effect.
const SHELL_WORDS: &str = "! . : [[ { } alias bg break builtin case cd command continue declare do done \
    elif else esac eval exec exit export fg fi for function getopts hash if jobs local read readonly \
    return select set shift source then time times trap type ulimit umask unalias unset until wait while";

#[derive(Debug, PartialEq, Eq)]
pub enum LineType {
    /// Only words and quotes: this is the argv.
    Plain(Vec<String>),
    /// One program, with expansions, redirections or assignments.
    Simple {
        /// The offset of the word that names the program.
        program_at: usize,
        /// Its name, unless the shell has a say in which one it is.
        program: Option<String>,
    },
    Compound,
    /// This quote or bracket is still open at the end.
    Unclosed(char),
}

#[derive(Default)]
struct ShellWord {
    /// With quotes removed. Only of use if `expands` is false.
    text: String,
    expands: bool,
}

pub fn classify(line: &str) -> LineType {
    let mut scanner = Scanner {
        line,
        chars: line.char_indices().peekable(),
    };
    scanner.command().unwrap_or_else(|classify| classify)
}

/// A method returns `Err` as soon as the kind of the whole line is known.
struct Scanner<'a> {
    line: &'a str,
    chars: Peekable<CharIndices<'a>>,
}

impl Scanner<'_> {
    fn command(&mut self) -> Result<LineType, LineType> {
        let mut words: Vec<ShellWord> = Vec::new();
        let mut program_at = None;
        let mut needs_shell = false;
        let mut sets_path = false;

        while let Some(start) = self.next_token() {
            let rest = &self.line[start..];
            if rest.starts_with('#') {
                while self.chars.next_if(|&(_, c)| c != '\n').is_some() {}
            } else if rest
                .trim_start_matches(|c: char| c.is_ascii_digit())
                .starts_with(['<', '>'])
            {
                self.redirection()?;
                needs_shell = true;
            } else if program_at.is_none() && is_assignment(rest) {
                self.word()?;
                needs_shell = true;
                sets_path |= rest.starts_with("PATH=");
            } else {
                program_at.get_or_insert(start);
                words.push(self.word()?);
            }
        }

        let (Some(program_at), Some(program)) = (program_at, words.first()) else {
            return Ok(if needs_shell {
                LineType::Compound
            } else {
                LineType::Plain(Vec::new())
            });
        };
        Ok(if SHELL_WORDS.split(' ').any(|word| word == program.text) {
            LineType::Compound
        } else if needs_shell || words.iter().any(|word| word.expands) {
            let program = (!program.expands && !sets_path).then(|| program.text.clone());
            LineType::Simple {
                program_at,
                program,
            }
        } else {
            LineType::Plain(words.into_iter().map(|word| word.text).collect())
        })
    }

    /// Skips blanks and line continuations, and gives the offset of what follows.
    fn next_token(&mut self) -> Option<usize> {
        loop {
            let &(offset, c) = self.chars.peek()?;
            if self.line[offset..].starts_with("\\\n") {
                self.chars.next();
            } else if !matches!(c, ' ' | '\t') {
                return Some(offset);
            }
            self.chars.next();
        }
    }

    fn next(&mut self) -> Option<char> {
        self.next_if(|_| true)
    }

    fn next_if(&mut self, wanted: impl Fn(char) -> bool) -> Option<char> {
        self.chars.next_if(|&(_, c)| wanted(c)).map(|(_, c)| c)
    }

    /// `2>&1`, `>> log`, `< input`. A here-document fails as a missing word.
    fn redirection(&mut self) -> Result<(), LineType> {
        while self.next_if(|c| c.is_ascii_digit()).is_some() {}
        self.next();
        self.next_if(|c| matches!(c, '>' | '&' | '|'));
        self.next_token();
        self.word().map(drop)
    }

    /// Fails where an operator stands in place of a word.
    fn word(&mut self) -> Result<ShellWord, LineType> {
        let in_word = |c| !" \t\n;&|()<>".contains(c);
        let mut word = match self.chars.peek() {
            Some(&(_, c)) if in_word(c) => ShellWord {
                text: String::new(),
                expands: c == '~',
            },
            _ => return Err(LineType::Compound),
        };
        while let Some(c) = self.next_if(in_word) {
            match c {
                '\\' => word
                    .text
                    .extend(self.next().or(Some(c)).filter(|&c| c != '\n')),
                '\'' => self.single_quoted(&mut word)?,
                '"' => self.double_quoted(&mut word)?,
                '$' | '`' => self.expansion(c, &mut word)?,
                _ => {
                    word.expands |= matches!(c, '*' | '?' | '[' | '{');
                    word.text.push(c);
                }
            }
        }
        Ok(word)
    }

    fn single_quoted(&mut self, word: &mut ShellWord) -> Result<(), LineType> {
        loop {
            match self.next().ok_or(LineType::Unclosed('\''))? {
                '\'' => return Ok(()),
                c => word.text.push(c),
            }
        }
    }

    fn double_quoted(&mut self, word: &mut ShellWord) -> Result<(), LineType> {
        loop {
            match self.next().ok_or(LineType::Unclosed('"'))? {
                '"' => return Ok(()),
                '\\' => match self.next_if(|c| "$`\"\\\n".contains(c)) {
                    Some('\n') => {}
                    escaped => word.text.push(escaped.unwrap_or('\\')),
                },
                c @ ('$' | '`') => self.expansion(c, word)?,
                c => word.text.push(c),
            }
        }
    }

    /// Skips `${…}`, `$(…)` or backquotes, whose operators are not those of the line.
    fn expansion(&mut self, first: char, word: &mut ShellWord) -> Result<(), LineType> {
        word.expands = true;
        word.text.push(first);
        let opener = if first == '`' {
            Some(first)
        } else {
            self.next_if(|c| matches!(c, '(' | '{'))
        };
        let mut open = Vec::from_iter(opener);
        while let Some(&innermost) = open.last() {
            match (innermost, self.next().ok_or(LineType::Compound)?) {
                ('(', ')') | ('{', '}') | ('`', '`') | ('"', '"') | ('\'', '\'') => {
                    open.pop();
                }
                ('\'', _) => {}
                (_, '\\') => drop(self.next()),
                ('`', _) => {}
                (_, '$') => open.extend(self.next_if(|c| matches!(c, '(' | '{'))),
                (_, c @ '`') | ('(' | '{', c @ ('"' | '\'')) | ('(', c @ '(') => open.push(c),
                ('(', '#' | '\n') => return Err(LineType::Compound),
                _ => {}
            }
        }
        Ok(())
    }
}

/// The variable's name that `text` starts with, which may be empty.
pub fn leading_name(text: &str) -> &str {
    if text.starts_with(|c: char| c.is_ascii_digit()) {
        return "";
    }
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    &text[..end.unwrap_or(text.len())]
}

fn is_assignment(text: &str) -> bool {
    let name = leading_name(text);
    !name.is_empty() && text[name.len()..].starts_with('=')
}
