//! The results of a run as JUnit XML: a test case for each finding, and for each listed ring without one.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use quick_xml::Writer;
use quick_xml::events::BytesText;

use super::report::{Report, escape_text};

const DECLARATION: &str = "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n";

struct TestCase<'a> {
    name: &'a str,
    /// `failure`, `skipped` or `error`, with its message and text.
    result: Option<(&'a str, &'a str, String)>,
    stderr: &'a str,
}

/// Fails now, and not after the run, if `path` cannot be used. It replaces only an XML file.
pub fn create_file(path: &Path) -> Result<File> {
    let create = || {
        if let Ok(metadata) = fs::symlink_metadata(path) {
            ensure!(metadata.is_file(), "it exists already, and is not a plain file");
            let mut start = Vec::new();
            File::open(path)?.take(5).read_to_end(&mut start)?;
            ensure!(matches!(&start[..], b"" | b"<?xml"), "it exists already, and is not XML");
        }
        Ok(File::create(path)?)
    };
    create().with_context(|| format!("cannot write {path:?}"))
}

pub fn write_report(mut file: File, report: &Report) -> io::Result<()> {
    let error = report.error.as_deref().map(|error| ("error", error, String::new()));
    let run = TestCase { name: "run", result: error, stderr: "" };
    let rings = report.rings.iter().filter(|ring| !ring.reaction.is_finding());
    let rings = rings.map(|ring| TestCase { name: &ring.id, result: None, stderr: &ring.stderr });
    let findings = report.findings.iter().map(|finding| {
        let (ring, tag) = (&finding.ring, if finding.known { "skipped" } else { "failure" });
        let result = Some((tag, ring.evidence.as_str(), finding.to_string()));
        TestCase { name: &ring.id, result, stderr: &ring.stderr }
    });
    let cases: Vec<_> = findings.chain([run]).chain(rings).collect();
    let count_results = |tag| {
        let results = cases.iter().filter_map(|case| case.result.as_ref());
        results.filter(|result| result.0 == tag).count().to_string()
    };
    let suite = format!("virtq-emu probe {}", report.device);
    let attributes = [
        ("name", suite.clone()),
        ("tests", cases.len().to_string()),
        ("failures", count_results("failure")),
        ("errors", count_results("error")),
        ("skipped", count_results("skipped")),
        ("time", format!("{:.3}", report.seconds)),
    ];
    let mut writer = Writer::new_with_indent(Vec::from(DECLARATION), ' ', 2);
    writer.create_element("testsuites").write_inner_content(|writer| {
        (writer.create_element("testsuite"))
            .with_attributes(attributes.iter().map(|(key, value)| (*key, value.as_str())))
            .write_inner_content(|writer| {
                cases.iter().try_for_each(|case| write_case(writer, &suite, case))
            })
            .map(drop)
    })?;
    file.write_all(&writer.into_inner())
}

fn write_case(writer: &mut Writer<Vec<u8>>, suite: &str, case: &TestCase<'_>) -> io::Result<()> {
    let name = escape_text(case.name);
    let element = writer.create_element("testcase");
    element.with_attributes([("classname", suite), ("name", &name)]).write_inner_content(
        |writer| {
            if let Some((tag, message, text)) = &case.result {
                (writer.create_element(*tag))
                    .with_attribute(("message", escape_text(message).as_str()))
                    .write_text_content(BytesText::new(&escape_text(text)))?;
            }
            if !case.stderr.is_empty() {
                let text = escape_text(case.stderr);
                writer.create_element("system-err").write_text_content(BytesText::new(&text))?;
            }
            Ok(())
        },
    )?;
    Ok(())
}
