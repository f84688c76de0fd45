//! The templates, their textual form, and their framings.

use virtq_emu::guest::malformed::{
    Buffer, DeviceKind, Expected, Framing, Template, Verdict, catalogue,
};

use crate::{FORMATS, RAM, create_generator};

/// Each distinct queue of each built-in device, and two custom devices.
fn list_templates() -> Vec<Template> {
    let custom = ["w1", "r1,r1,r1,r1,r1,r1,r1,r1,w32760/r32768"].map(|text| text.parse().unwrap());
    let mut templates: Vec<Template> = Vec::new();
    for device in DeviceKind::BUILT_IN.map(|(_, kind)| kind).into_iter().chain(custom) {
        for template in (0..4).map(|queue| Template::new(device.clone()).with_queue(queue)) {
            if templates.iter().all(|other| other.requests() != template.requests()) {
                templates.push(template);
            }
        }
    }
    templates
}

#[test]
fn every_framing_of_every_template_is_valid() {
    for generator in list_templates().into_iter().map(create_generator) {
        let request_count = generator.template.requests().len();
        for format in FORMATS {
            assert!(generator.generate_valid(format, Framing::Conventional).is_some());
            for case in Framing::ALL.map(|framing| generator.generate_valid(format, framing)) {
                let Some(plan) = case.map(|case| case.build(RAM).unwrap()) else { continue };
                assert_eq!(plan.expected, vec![Expected::Serve; request_count], "{plan:?}");
                assert_eq!(plan.violation, None);
            }
        }
    }
}

#[test]
fn framings_cut_a_block_request_as_they_are_named() {
    let generator = create_generator(Template::new(DeviceKind::Block));
    let describe = |framing| {
        let case = generator.generate_valid(FORMATS[0], framing).unwrap();
        let request = case.requests().next().unwrap();
        format!(
            "{framing}: {} {:?}",
            DeviceKind::Custom(vec![request.buffers.clone()]),
            request.layout
        )
    };
    let expected = [
        "conventional: r16=00000000,w512,w1 Direct",
        "merged: r16=00000000,w513 Direct",
        "split-header: r14=00000000,r2,w512,w1 Direct",
        "split-payload: r16=00000000,w256,w256,w1 Direct",
        "indirect: r16=00000000,w512,w1 Indirect",
        "indirect-tail: r16=00000000,w512,w1 IndirectTail",
    ];
    assert_eq!(Framing::ALL.map(describe), expected);
    assert_eq!(generator.generate_valid(FORMATS[1], Framing::IndirectTail), None);
}

#[test]
fn every_fault_breaks_its_rule_with_every_template() {
    for (seed, template) in (0..).zip(list_templates()) {
        let generator = create_generator(template);
        for fault in FORMATS.into_iter().flat_map(catalogue) {
            let plan = generator.generate_fault(fault, seed).build(RAM).unwrap();
            let verdict = match (plan.is_queue_valid, plan.rejected_index()) {
                (false, _) => Verdict::RefuseQueue,
                (true, Some(_)) => Verdict::Stop,
                (true, None) => Verdict::Serve,
            };
            let rule = plan.violation.as_ref().map(|violation| violation.rule().id);
            assert_eq!((verdict, rule), (fault.verdict, Some(fault.rule.id)), "{plan:?}");
            assert_eq!(plan.valid_count(), plan.expected.len().saturating_sub(1), "{plan:?}");
            let is_custom = matches!(plan.case.template.device, DeviceKind::Custom(_));
            assert!(is_custom || !plan.case.needs_allow_writes(), "{plan:?}");
        }
    }
}

#[test]
fn a_device_round_trips_through_its_textual_form() {
    for (name, kind) in DeviceKind::BUILT_IN {
        assert_eq!((name.parse(), kind.to_string()), (Ok(kind.clone()), name.into()));
    }
    let expected = DeviceKind::Custom(vec![
        vec![Buffer::readable(&[0xab, 0, 0x70]), Buffer::writable(9)],
        vec![Buffer::writable(1)],
    ]);
    assert_eq!(expected.to_string(), "r3=ab00,w9/w1");
    assert_eq!(" r3=AB0070, w9 / w1\n".parse(), Ok(expected));
}

#[test]
fn an_invalid_description_gets_its_reason() {
    let too_many = ["w1"; 9].join("/");
    for (text, reason) in [
        ("", "unknown device ``: expected one of block, network,"),
        ("rng", "unknown device `rng`"),
        ("r16,", "invalid buffer ``: expected rLEN"),
        ("r16,é", "invalid buffer `é`: expected rLEN"),
        ("r0", "LEN must be a number from 1 to 32768"),
        ("w99999999999", "LEN must be a number from 1 to 32768"),
        ("r4=0x01", "with no 0x prefix"),
        ("r4=012", "pairs of hexadecimal digits"),
        ("r1=0102", "HEX has 2 bytes, and LEN is 1"),
        ("w4=01", "a writable buffer has no contents"),
        ("w1/w4,r4", "request 2 has a readable buffer after a writable one"),
        ("r32768,w1", "request 1 has 32769 bytes"),
        (&too_many, "1 to 8 requests, not 9"),
    ] {
        let message = text.parse::<DeviceKind>().unwrap_err().to_string();
        assert!(message.contains(reason), "{text}: {message}");
    }
}
