use super::*;
use crate::config::read_env_file;

fn read(text: &str) -> Result<Vec<(String, String)>, Error> {
    read_env_file(&TestDir::new().write(".env", text, 0o600), None)
}

#[test]
fn each_line_in_the_manual_gives_the_value_beside_it() {
    let manual = include_str!("../../../docs/configuration.md");
    let (_, table) = manual.split_once("| Line | Value | Rule |\n").unwrap();
    let rows = table.lines().skip(1).take_while(|row| !row.is_empty());
    let rows: Vec<Vec<_>> = rows
        .map(|row| row.split('|').map(str::trim).collect())
        .collect();
    assert!(rows.len() > 5);
    for row in rows {
        let value = match read(row[1].trim_matches('`')) {
            Ok(variables) => format!("`{}`", variables[0].1.replace('\n', "`, a new line, `")),
            Err(_) => "an error".to_owned(),
        };
        assert_eq!(value, row[2], "{}", row[1]);
    }
}

#[test]
fn files_as_people_write_them_are_read() {
    for (text, expected) in [
        ("\u{feff}# a\r\n\r\n; b\r\n  export A = b \r\n", "b"),
        ("A=two words # a comment", "two words"),
        ("A= # a comment", ""),
        ("A=", ""),
        ("# a\rA=b\rB=c\r", "b"),
        ("A=first\nA=last\nHOME\nexport A", "last"),
        ("A=a=b \"c\" it's", "a=b \"c\" it's"),
        ("A=C:\\new\\\nB=1", "C:\\new\\"),
        ("A=-a \\\n--b=1", "-a --b=1"),
        ("A='one\r\n two' # a comment", "one\n two"),
        ("A=\"one\\ntwo \\\" \\$ \\d\"", "one\ntwo \" $ \\d"),
        ("B=b\nA=${B}/\"${ZSO_UNSET:-c}\"", "b/\"c\""),
        ("A=\"${PATH}\"", &std::env::var("PATH").unwrap()),
    ] {
        assert_eq!(
            read(text).unwrap()[0],
            ("A".into(), expected.into()),
            "{text}"
        );
    }
}

#[test]
fn passwords_stay_as_typed() {
    for password in [
        "pa$$word",
        "pa$PATH",
        "$2b$12$abc",
        "$ecret",
        "end$",
        "a#b",
        "#ab",
        "a${b",
        "a`b`",
        "a\\b",
    ] {
        for quote in ["", "'", "\""] {
            assert_eq!(
                read(&format!("A={quote}{password}{quote}")).unwrap()[0].1,
                password
            );
        }
    }
    assert_eq!(read("A='${PATH} #x \\n'").unwrap()[0].1, "${PATH} #x \\n");
}

#[test]
fn a_doubtful_line_is_named_but_not_shown() {
    for (line, cause) in [
        ("A=my #secret", "could start a comment"),
        ("A=${secret}", "not set"),
        ("A=/secret:$PATH", "a variable or plain text"),
        ("A='secret\nB=1", "never closed"),
        ("A='my'secret", "after the closing"),
        ("A: secret", "expected NAME=value"),
        ("=secret", "expected NAME=value"),
        ("A=secret\0", "NUL"),
    ] {
        let error = read(&format!("# a\nB=1\n{line}")).unwrap_err();
        assert!(!error.to_string().contains("secret"), "{error}");
        assert_refused(Err::<(), _>(error), ".env:3", cause);
    }
}

#[test]
fn size_and_expansion_are_bounded() {
    assert_refused(
        read(&"#".repeat((1 << 20) + 1)),
        ".env",
        "larger than 1 MiB",
    );
    assert_refused(
        read(&format!("A=x\n{}", "A=${A}${A}\n".repeat(99))),
        ".env:21",
        "more than 1 MiB",
    );
}
