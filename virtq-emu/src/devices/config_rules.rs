//! How a driver may access a device's configuration space (§2.5).

use std::ops::Range;

use virtq::wire::{Features, TypeLayout, Width, Wire};

use crate::rules::{self, Log, Rule, violation};

/// The rules of one device type's configuration space, for
/// [`Device::config_rules`](crate::Device::config_rules). The register models check each access
/// against them. The default has no layout, and only forbids a write before FEATURES_OK.
///
/// ```
/// use virtq::wire::{Features, Le16, Le32};
/// use virtq_emu::devices::ConfigRules;
/// use virtq_emu::rules::Rule;
///
/// virtq::wire_struct! {
///     #[repr(C, align(4))]
///     struct Config: size 8, align 4 {
///         0 => line_count: Le16,
///         2 => selected_line: Le16,
///         4 => names_len: Le32,
///     }
/// }
/// const NAMES: Features = Features::bit(0);
/// const READ_ONLY: &Rule =
///     &Rule { id: "gpio.read-only", section: "5.18.4", summary: "`line_count` is not written." };
///
/// let rules = ConfigRules::new::<Config>()
///     .optional(4..8, NAMES)
///     .read_only(0..2, READ_ONLY, "only `selected_line` is writable");
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ConfigRules {
    layout: Option<TypeLayout>,
    optional: Vec<(Range<usize>, Features)>,
    read_only: Vec<(Range<usize>, &'static Rule, &'static str)>,
    legacy_writable: Range<usize>,
    pub(crate) allows_early_writes: bool,
}

impl ConfigRules {
    /// The space starts with a `T`. On a modern interface, each field takes accesses of its own width
    /// ([`CONFIG_WIDTH`](rules::CONFIG_WIDTH)).
    pub fn new<T: Wire>() -> Self {
        Self { layout: Some(T::LAYOUT), ..Self::default() }
    }

    /// The fields at these byte `offsets` exist only if `feature` is offered
    /// ([`CONFIG_OPTIONAL`](rules::CONFIG_OPTIONAL)). An access needs the feature of every range
    /// that it overlaps.
    pub fn optional(mut self, offsets: Range<usize>, feature: Features) -> Self {
        self.optional.push((offsets, feature));
        self
    }

    /// A write that overlaps these byte `offsets` is reported under `rule`, with `hint`. The device
    /// model still receives it.
    pub fn read_only(
        mut self,
        offsets: Range<usize>,
        rule: &'static Rule,
        hint: &'static str,
    ) -> Self {
        self.read_only.push((offsets, rule, hint));
        self
    }

    /// A legacy driver may write these byte `offsets`, though they are [`read_only`](Self::read_only).
    pub(crate) fn legacy_writable(self, offsets: Range<usize>) -> Self {
        Self { legacy_writable: offsets, ..self }
    }

    /// The driver may write before FEATURES_OK
    /// ([`INIT_CONFIG_EARLY`](rules::INIT_CONFIG_EARLY) does not apply).
    pub fn allow_early_writes(mut self) -> Self {
        self.allows_early_writes = true;
        self
    }

    /// The name and size of the integer that contains byte `offset`.
    pub(crate) fn find_field(&self, offset: usize) -> Option<(&'static str, usize)> {
        find_field("", self.layout.as_ref()?, offset)
    }

    /// Checks that the `len` bytes at `offset` exist on a device that offers `offered`.
    pub(crate) fn check_presence(
        &self,
        offset: usize,
        len: usize,
        offered: Features,
        log: &mut Log,
    ) {
        for (range, feature) in &self.optional {
            let Some(bit) = (*feature - offered).bits().checked_ilog2() else { continue };
            let Some(field) = self.locate_overlap(range, offset, len) else { continue };
            log.record(violation!(
                rules::CONFIG_OPTIONAL,
                "{field} is accessed, and feature bit {bit} is not offered",
                "without its feature, the field means nothing and may not exist",
                field,
                bit
            ));
        }
    }

    pub(crate) fn check_width(&self, offset: usize, len: usize, log: &mut Log) {
        if let Some((name, size)) = self.find_field(offset)
            && len != Width::for_field(size).bytes()
        {
            let (bits, field_bits) = (8 * len, 8 * size);
            log.record(violation!(
                rules::CONFIG_WIDTH,
                "the configuration's {field_bits}-bit `{name}` is accessed {bits} bits wide",
                "access one field at a time, at its own width; 64 bits as two of 32",
                field_bits,
                name,
                bits
            ));
        }
    }

    pub(crate) fn check_writable(&self, offset: usize, len: usize, is_legacy: bool, log: &mut Log) {
        if is_legacy
            && self.legacy_writable.start <= offset
            && offset + len <= self.legacy_writable.end
        {
            return;
        }
        for (range, rule, hint) in &self.read_only {
            if let Some(field) = self.locate_overlap(range, offset, len) {
                log.record(violation!(
                    rule,
                    "{field} is written, and is read-only",
                    "{hint}",
                    field,
                    hint = *hint
                ));
            }
        }
    }

    /// Returns the first field in `range` that the `len` bytes at `offset` overlap.
    fn locate_overlap(
        &self,
        range: &Range<usize>,
        offset: usize,
        len: usize,
    ) -> Option<FieldLocation> {
        let start = offset.max(range.start);
        (start < range.end.min(offset + len)).then(|| {
            self.find_field(start)
                .map_or(FieldLocation::Offset(start), |(name, _)| FieldLocation::Named(name))
        })
    }
}

/// A field of the configuration space, as a violation names it.
#[derive(Clone, Copy, PartialEq, strum::Display)]
enum FieldLocation {
    #[strum(to_string = "the configuration's `{0}`")]
    Named(&'static str),
    #[strum(to_string = "offset {0} of the configuration")]
    Offset(usize),
}

fn find_field(
    name: &'static str,
    layout: &TypeLayout,
    offset: usize,
) -> Option<(&'static str, usize)> {
    match *layout {
        _ if offset >= layout.size() => None,
        TypeLayout::Integer(size) => Some((name, size)),
        TypeLayout::Array(element, _) => find_field(name, element, offset % element.size()),
        TypeLayout::Struct { fields, .. } => fields.iter().find_map(|field| {
            find_field(field.name, &field.layout, offset.checked_sub(field.offset)?)
        }),
    }
}
