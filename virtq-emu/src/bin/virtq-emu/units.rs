//! Values as people type and read them.

use std::fmt;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use virtq::wire::{QueueSize, RingFormat};

/// A ring format, as an option's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Ring {
    Split,
    Packed,
}

impl From<RingFormat> for Ring {
    fn from(format: RingFormat) -> Self {
        match format {
            RingFormat::Split => Self::Split,
            RingFormat::Packed => Self::Packed,
        }
    }
}

impl fmt::Display for Ring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// `bytes` as one word for a shell, in printable text.
#[cfg(vhost_user)]
pub fn shell_word(bytes: &[u8]) -> String {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains(char::is_control));
    match text.and_then(|text| shlex::try_quote(text).ok()) {
        Some(word) => word.into(),
        None => format!("$'{}'", bytes.escape_ascii()),
    }
}

/// Parses a count or a size. `4096`, `4k`, `4K`, `4KiB` and `4 KiB` are all the same.
pub fn parse_count(text: &str) -> Result<usize, String> {
    let text = text.trim();
    // The parser would round this.
    if text.parse::<f64>().is_ok_and(|number| number.fract() != 0.0) {
        return Err("expected a whole number".into());
    }
    match parse_size::Config::new().with_binary().parse_size(text).map(usize::try_from) {
        Ok(Ok(0)) => Err("it must be at least 1".into()),
        Ok(Ok(count)) => Ok(count),
        Ok(Err(_)) | Err(parse_size::Error::PosOverflow) => Err("the number is too large".into()),
        Err(_) => Err("expected a positive number, such as 4096, 4k or 4KiB".into()),
    }
}

/// Parses a count of ring entries, which a debugger may have printed in hexadecimal.
pub fn parse_queue_size(text: &str) -> Result<QueueSize, String> {
    let lower = text.trim().to_lowercase();
    let hex = lower.strip_prefix("0x").and_then(|digits| u64::from_str_radix(digits, 16).ok());
    let count = parse_count(&hex.map_or(lower, |count| count.to_string()))?;
    let size = u16::try_from(count).ok().and_then(QueueSize::new);
    size.ok_or_else(|| format!("a queue has at most {} entries", QueueSize::MAX))
}

/// Parses `on` or `off`, or a usual word for either.
pub fn parse_switch(text: &str) -> Result<bool, String> {
    match text.trim().to_lowercase().as_str() {
        "on" | "true" | "yes" | "1" => Ok(true),
        "off" | "false" | "no" | "0" => Ok(false),
        _ => Err("expected on or off".into()),
    }
}

/// Parses a length of time, such as `200ms`.
pub fn parse_time(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text.trim()) {
        Ok(time) if time >= Duration::from_millis(1) => Ok(time),
        Ok(_) => Err("it must be at least 1ms".into()),
        Err(error) => Err(format!("{error}; write a time as 200ms or 2s")),
    }
}

/// Three significant figures, and `k`, `M` or `G` for the thousands.
pub fn si(value: f64) -> String {
    scaled(value, ["", " k", " M", " G"])
}

/// Three significant figures of a time.
pub fn nanoseconds(value: f64) -> String {
    scaled(value, [" ns", " µs", " ms", " s"])
}

fn scaled(mut value: f64, units: [&str; 4]) -> String {
    let mut step = 0;
    while value >= 999.5 && step + 1 < units.len() {
        (value, step) = (value / 1000.0, step + 1);
    }
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$}{}", units[step])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(vhost_user)]
    fn any_path_is_one_printable_word() {
        let words = [&b"a.sock"[..], b"a b", b"\xff'\n"].map(shell_word);
        assert_eq!(words, ["a.sock", "'a b'", r"$'\xff\'\n'"]);
    }

    #[test]
    fn rounding_carries_into_the_next_unit() {
        let shown = [0.5, 9.996, 99.96, 999.4, 999.6, 12_345_678.0, 5e12].map(si);
        assert_eq!(shown, ["0.50", "10.0", "100", "999", "1.00 k", "12.3 M", "5000 G"]);
    }
}
