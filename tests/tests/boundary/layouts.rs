//! Each wire struct and constant, beside its counterpart in Linux's headers or `virtio-bindings`.
//! One that is declared in `virtq::wire` and is missing here fails a test.

use virtio_bindings::{virtio_blk, virtio_config, virtio_ring};
use virtq::wire::pci::{
    self, CapabilityType, Command, bridge, capability, common, header, legacy, msix,
};
use virtq::wire::{
    DescriptorFlags, DeviceType, Features, InterruptCause, QueueSize, RingFormat, RingLayout,
    Status, balloon, blk, console, fs, gpu, input, mmio, net, ninep, packed, rtc, snd, split,
    vsock,
};

use crate::oracle::{Comparisons, bindings, constants};

/// The fields are the C struct's, in our order. `..` allows a newer header to have more.
#[rustfmt::skip]
pub fn structs(comparisons: &mut Comparisons) {
    comparisons.linux::<split::Descriptor>("vring_desc: addr len flags next");
    comparisons.linux::<split::RingHeader>("vring_avail: flags idx");
    comparisons.linux::<split::UsedElem>("vring_used_elem: id len");
    comparisons.linux::<packed::Descriptor>("vring_packed_desc: addr len id flags");
    comparisons.linux::<packed::EventSuppress>("vring_packed_desc_event: off_wrap flags");
    comparisons.linux::<blk::Header>("virtio_blk_outhdr: type ioprio sector");
    comparisons.linux::<blk::DiscardWriteZeroes>("virtio_blk_discard_write_zeroes: sector num_sectors flags");
    comparisons.linux::<blk::Config>("virtio_blk_config: capacity size_max seg_max geometry.cylinders
        geometry.heads geometry.sectors blk_size physical_block_exp alignment_offset min_io_size
        opt_io_size wce unused num_queues max_discard_sectors max_discard_seg
        discard_sector_alignment max_write_zeroes_sectors max_write_zeroes_seg
        write_zeroes_may_unmap unused1 max_secure_erase_sectors max_secure_erase_seg
        secure_erase_sector_alignment ..");
    comparisons.linux::<net::Header>("virtio_net_hdr: flags gso_type hdr_len gso_size csum_start csum_offset");
    comparisons.linux::<net::HeaderMrgRxbuf>("virtio_net_hdr_mrg_rxbuf: hdr num_buffers");
    comparisons.linux::<net::CtrlHeader>("virtio_net_ctrl_hdr: class cmd");
    comparisons.linux::<net::Config>("virtio_net_config: mac status max_virtqueue_pairs mtu ..");
    comparisons.linux::<console::Config>("virtio_console_config: cols rows max_nr_ports emerg_wr");
    comparisons.linux::<console::Control>("virtio_console_control: id event value");
    comparisons.linux::<input::Config>("virtio_input_config: select subsel size reserved u");
    comparisons.linux::<input::AbsInfo>("virtio_input_absinfo: min max fuzz flat res");
    comparisons.linux::<input::DevIds>("virtio_input_devids: bustype vendor product version");
    comparisons.linux::<input::RawEvent>("virtio_input_event: type code value");
    comparisons.linux::<ninep::Config>("virtio_9p_config: tag_len");
    // No header has it, so this is 9P's own `size[4] type[1] tag[2]`. QEMU checks it for real.
    comparisons.layout::<ninep::Header>(crate::oracle::Counterpart {
        size: Some("7".into()),
        align: "1".into(),
        fields: [["0", "4"], ["4", "1"], ["5", "2"]].map(|field| field.map(String::from)).into(),
    });
    comparisons.linux::<snd::Config>("virtio_snd_config: jacks streams chmaps ..");
    comparisons.linux::<snd::RawEvent>("virtio_snd_event: hdr data");
    comparisons.linux::<snd::QueryInfo>("virtio_snd_query_info: hdr start_id count size");
    comparisons.linux::<snd::RawJackInfo>("virtio_snd_jack_info: hdr features hda_reg_defconf hda_reg_caps connected padding");
    comparisons.linux::<snd::JackRemap>("virtio_snd_jack_remap: hdr.hdr hdr.jack_id association sequence");
    comparisons.linux::<snd::PcmHeader>("virtio_snd_pcm_hdr: hdr stream_id");
    comparisons.linux::<snd::PcmInfo>("virtio_snd_pcm_info: hdr features formats rates direction channels_min channels_max padding");
    comparisons.linux::<snd::PcmSetParams>("virtio_snd_pcm_set_params: hdr buffer_bytes period_bytes features channels format rate padding");
    comparisons.linux::<snd::PcmStatus>("virtio_snd_pcm_status: status latency_bytes");
    comparisons.linux::<snd::ChmapInfo>("virtio_snd_chmap_info: hdr direction channels positions");
    comparisons.linux::<fs::Config>("virtio_fs_config: tag num_request_queues");
    // Newer headers divide the last four bytes into two fields.
    comparisons.layout::<fs::InHeader>(crate::oracle::Counterpart {
        size: Some("sizeof(struct fuse_in_header)".into()),
        align: "_Alignof(struct fuse_in_header)".into(),
        fields: ["len", "opcode", "unique", "nodeid", "uid", "gid", "pid"].into_iter()
            .map(|field| [format!("offsetof(struct fuse_in_header, {field})"), format!("sizeof((struct fuse_in_header){{}}.{field})")])
            .chain([["36".into(), "4".into()]]).collect(),
    });
    comparisons.linux::<fs::OutHeader>("fuse_out_header: len error unique");
    comparisons.linux::<balloon::Config>("virtio_balloon_config: num_pages actual ..");
    comparisons.linux::<balloon::Stat>("virtio_balloon_stat: tag val");
    comparisons.linux::<rtc::Head>("virtio_rtc_req_head: msg_type reserved");
    comparisons.linux::<rtc::Head>("virtio_rtc_notif_head: msg_type reserved");
    comparisons.linux::<rtc::ClockMessage>("virtio_rtc_req_read: head clock_id reserved");
    comparisons.linux::<rtc::ClockMessage>("virtio_rtc_req_clock_cap: head clock_id reserved");
    comparisons.linux::<rtc::ClockMessage>("virtio_rtc_req_read_alarm: head clock_id reserved");
    comparisons.linux::<rtc::ClockMessage>("virtio_rtc_notif_alarm: head clock_id reserved");
    comparisons.linux::<rtc::ReqCross>("virtio_rtc_req_read_cross: head clock_id hw_counter reserved");
    comparisons.linux::<rtc::ReqCross>("virtio_rtc_req_cross_cap: head clock_id hw_counter reserved");
    comparisons.linux::<rtc::ReqSetAlarm>("virtio_rtc_req_set_alarm: head alarm_time clock_id flags reserved");
    comparisons.linux::<rtc::ReqSetAlarmEnabled>("virtio_rtc_req_set_alarm_enabled: head clock_id flags reserved");
    comparisons.linux::<rtc::RespHead>("virtio_rtc_resp_head: status reserved");
    comparisons.linux::<rtc::RespCfg>("virtio_rtc_resp_cfg: head num_clocks reserved");
    comparisons.linux::<rtc::RespClockCap>("virtio_rtc_resp_clock_cap: head type leap_second_smearing flags reserved");
    comparisons.linux::<rtc::RespCrossCap>("virtio_rtc_resp_cross_cap: head flags reserved");
    comparisons.linux::<rtc::RespRead>("virtio_rtc_resp_read: head clock_reading");
    comparisons.linux::<rtc::RespReadCross>("virtio_rtc_resp_read_cross: head clock_reading counter_cycles");
    comparisons.linux::<rtc::RespReadAlarm>("virtio_rtc_resp_read_alarm: head alarm_time flags reserved");
    comparisons.linux::<vsock::Config>("virtio_vsock_config: guest_cid");
    comparisons.linux::<vsock::Header>("virtio_vsock_hdr: src_cid dst_cid src_port dst_port len type op flags buf_alloc fwd_cnt");
    comparisons.linux::<vsock::Event>("virtio_vsock_event: id");
    comparisons.linux::<gpu::Config>("virtio_gpu_config: events_read events_clear num_scanouts num_capsets ..");
    comparisons.linux::<gpu::Header>("virtio_gpu_ctrl_hdr: type flags fence_id ctx_id ring_idx padding");
    comparisons.linux::<gpu::RawRect>("virtio_gpu_rect: x y width height");
    comparisons.linux::<gpu::DisplayOne>("virtio_gpu_display_one: r enabled flags");
    comparisons.linux::<gpu::RespDisplayInfo>("virtio_gpu_resp_display_info: hdr pmodes");
    comparisons.linux::<gpu::GetEdid>("virtio_gpu_cmd_get_edid: hdr scanout padding");
    comparisons.linux::<gpu::RespEdid>("virtio_gpu_resp_edid: hdr size padding edid");
    comparisons.linux::<gpu::ResourceCreate2d>("virtio_gpu_resource_create_2d: hdr resource_id format width height");
    comparisons.linux::<gpu::ResourceUnref>("virtio_gpu_resource_unref: hdr resource_id padding");
    comparisons.linux::<gpu::ResourceUnref>("virtio_gpu_resource_detach_backing: hdr resource_id padding");
    comparisons.linux::<gpu::ResourceAttachBacking>("virtio_gpu_resource_attach_backing: hdr resource_id nr_entries");
    comparisons.linux::<gpu::MemEntry>("virtio_gpu_mem_entry: addr length padding");
    comparisons.linux::<gpu::TransferToHost2d>("virtio_gpu_transfer_to_host_2d: hdr r offset resource_id padding");
    comparisons.linux::<gpu::SetScanout>("virtio_gpu_set_scanout: hdr r scanout_id resource_id");
    comparisons.linux::<gpu::ResourceFlush>("virtio_gpu_resource_flush: hdr r resource_id padding");
    comparisons.linux::<gpu::UpdateCursor>("virtio_gpu_update_cursor: hdr pos.scanout_id pos.x pos.y
        pos.padding resource_id hot_x hot_y padding");
    // The headers have no struct for it, so this checks only its fields, against a like pair.
    comparisons.layout::<console::Resize>(crate::oracle::Counterpart {
        size: None,
        align: "_Alignof(__u16)".into(),
        fields: ["cols", "rows"].map(|field| [format!("offsetof(struct virtio_console_config, {field})"), "sizeof(__u16)".into()]).into(),
    });

    bindings!(comparisons, split::Descriptor = virtio_ring::vring_desc { addr len flags next });
    bindings!(comparisons, split::RingHeader = virtio_ring::vring_avail { flags idx });
    bindings!(comparisons, split::UsedElem = virtio_ring::vring_used_elem { id len });
    bindings!(comparisons, packed::Descriptor = virtio_ring::vring_packed_desc { addr len id flags });
    bindings!(comparisons, packed::EventSuppress = virtio_ring::vring_packed_desc_event { off_wrap flags });
    bindings!(comparisons, blk::Header = virtio_blk::virtio_blk_outhdr { type_ ioprio sector });
}

/// Each name is compared with the C expression that is the prefix and then the same name, or the
/// text after `=`.
#[rustfmt::skip]
pub fn constants(comparisons: &mut Comparisons) {
    constants! { comparisons,
        Features "1ULL << VIRTIO_F_":
            ANY_LAYOUT VERSION_1 ACCESS_PLATFORM RING_PACKED IN_ORDER ORDER_PLATFORM RING_RESET;
        Features "1ULL << VIRTIO_RING_F_": INDIRECT_DESC EVENT_IDX;
        Features "1ULL << ": NOTIFICATION_DATA=(virtio_config::VIRTIO_F_NOTIFICATION_DATA);
        Status "VIRTIO_CONFIG_S_": ACKNOWLEDGE DRIVER DRIVER_OK FEATURES_OK NEEDS_RESET FAILED;
        InterruptCause "VIRTIO_MMIO_INT_": QUEUE="VRING" CONFIG;
        DeviceType "VIRTIO_ID_": NETWORK="NET" BLOCK CONSOLE ENTROPY="RNG" NINE_P="9P" GPU INPUT VSOCK;
        DeviceType "VIRTIO_ID_": SOUND;

        DescriptorFlags "VRING_DESC_F_": NEXT WRITE INDIRECT;
        DescriptorFlags "1 << VRING_PACKED_DESC_F_": AVAIL USED;
        split "VRING_": NO_NOTIFY="AVAIL_F_NO_INTERRUPT" NO_NOTIFY="USED_F_NO_NOTIFY";
        packed::EventSuppress "VRING_PACKED_EVENT_FLAG_": ENABLE DISABLE DESC;
        packed::Position "1 << VRING_PACKED_EVENT_F_": START="WRAP_CTR";
        RingLayout "VIRTIO_PCI_": LEGACY_PAGE_SIZE="VRING_ALIGN";

        blk "1 << VIRTIO_BLK_F_": SIZE_MAX SEG_MAX RO BLK_SIZE FLUSH
            MQ DISCARD WRITE_ZEROES;
        blk "VIRTIO_BLK_": ID_BYTES;
        blk::DiscardWriteZeroes "VIRTIO_BLK_WRITE_ZEROES_FLAG_": UNMAP;
        blk "VIRTIO_BLK_S_": S_OK="OK" S_IOERR="IOERR" S_UNSUPP="UNSUPP";
        blk::Header "VIRTIO_BLK_T_": IN OUT FLUSH GET_ID DISCARD WRITE_ZEROES;

        net "1ULL << VIRTIO_NET_F_":
            CSUM GUEST_CSUM MTU MAC MRG_RXBUF STATUS
            CTRL_VQ CTRL_RX CTRL_VLAN MQ
            CTRL_MAC_ADDR CTRL_RX_EXTRA NOTF_COAL RSS
            GUEST_TSO4 GUEST_TSO6 GUEST_ECN HOST_TSO4 HOST_TSO6 HOST_ECN;
        net "VIRTIO_NET_": S_LINK_UP OK ERR;
        net "ETH_": ETH_HLEN="HLEN" ETH_MIN_MTU="MIN_MTU" ETH_DATA_LEN="DATA_LEN";
        net::Header "VIRTIO_NET_HDR_F_": NEEDS_CSUM DATA_VALID;
        net::Header "VIRTIO_NET_HDR_": GSO_TCPV4 GSO_TCPV6 GSO_ECN;
        net::CtrlHeader "VIRTIO_NET_CTRL_":
            RX_PROMISC="RX << 8 | VIRTIO_NET_CTRL_RX_PROMISC"
            RX_ALLMULTI="RX << 8 | VIRTIO_NET_CTRL_RX_ALLMULTI"
            MAC_TABLE_SET="MAC << 8 | VIRTIO_NET_CTRL_MAC_TABLE_SET"
            MAC_ADDR_SET="MAC << 8 | VIRTIO_NET_CTRL_MAC_ADDR_SET"
            VLAN_ADD="VLAN << 8 | VIRTIO_NET_CTRL_VLAN_ADD"
            VLAN_DEL="VLAN << 8 | VIRTIO_NET_CTRL_VLAN_DEL"
            MQ_VQ_PAIRS_SET="MQ << 8 | VIRTIO_NET_CTRL_MQ_VQ_PAIRS_SET";
        console "1 << VIRTIO_CONSOLE_F_": SIZE MULTIPORT EMERG_WRITE;
        console::Control "VIRTIO_CONSOLE_":
            DEVICE_READY DEVICE_ADD="PORT_ADD" DEVICE_REMOVE="PORT_REMOVE" PORT_READY CONSOLE_PORT RESIZE PORT_OPEN PORT_NAME;
        input::Config "VIRTIO_INPUT_CFG_":
            ID_NAME ID_SERIAL ID_DEVIDS PROP_BITS EV_BITS
            ABS_INFO;
        ninep "1 << VIRTIO_9P_": MOUNT_TAG;
        DeviceType "VIRTIO_ID_": RTC="CLOCK";
        rtc "1 << VIRTIO_RTC_F_": ALARM;
        rtc "VIRTIO_RTC_": FLAG_CROSS_CAP FLAG_ALARM_CAP FLAG_ALARM_ENABLED;
        rtc::Head "VIRTIO_RTC_":
            REQ_READ REQ_READ_CROSS REQ_CFG REQ_CLOCK_CAP REQ_CROSS_CAP REQ_READ_ALARM REQ_SET_ALARM
            REQ_SET_ALARM_ENABLED NOTIF_ALARM;
        rtc::RespHead "VIRTIO_RTC_": S_OK S_EOPNOTSUPP S_ENODEV S_EINVAL S_EIO;
        rtc::ClockType "VIRTIO_RTC_CLOCK_": UTC TAI MONOTONIC UTC_SMEARED UTC_MAYBE_SMEARED;
        rtc::Smearing "VIRTIO_RTC_SMEAR_": UNSPECIFIED NOON_LINEAR UTC_SLS;
        rtc::Counter "VIRTIO_RTC_COUNTER_": ARM_VCT X86_TSC;
        snd "VIRTIO_SND_VQ_": CONTROLQ="CONTROL" EVENTQ="EVENT" TXQ="TX" RXQ="RX";
        snd "VIRTIO_SND_":
            R_JACK_INFO R_JACK_REMAP R_PCM_INFO R_PCM_SET_PARAMS R_PCM_PREPARE R_PCM_RELEASE R_PCM_START
            R_PCM_STOP R_CHMAP_INFO S_OK S_BAD_MSG S_NOT_SUPP S_IO_ERR D_OUTPUT D_INPUT CHMAP_MAX_SIZE;
        snd::RawEvent "VIRTIO_SND_EVT_": JACK_CONNECTED JACK_DISCONNECTED PCM_PERIOD_ELAPSED PCM_XRUN;
        snd::RawJackInfo "1 << VIRTIO_SND_JACK_": F_REMAP;
        snd::PcmInfo "1 << VIRTIO_SND_PCM_": F_MSG_POLLING F_EVT_XRUNS;
        DeviceType "VIRTIO_ID_": BALLOON FS;
        fs::InHeader "FUSE_":
            LOOKUP FORGET GETATTR READLINK OPEN READ WRITE STATFS GETXATTR LISTXATTR INIT READDIR SETLKW
            INTERRUPT BATCH_FORGET READDIRPLUS;
        balloon "1 << VIRTIO_BALLOON_F_": MUST_TELL_HOST STATS_VQ DEFLATE_ON_OOM FREE_PAGE_HINT PAGE_REPORTING="REPORTING";
        balloon "VIRTIO_BALLOON_": PFN_SHIFT;
        balloon::Stat "VIRTIO_BALLOON_S_":
            SWAP_IN SWAP_OUT MAJFLT MINFLT MEMFREE MEMTOT AVAIL CACHES HTLB_PGALLOC HTLB_PGFAIL;
        vsock::Header "VIRTIO_VSOCK_OP_":
            INVALID REQUEST RESPONSE RST SHUTDOWN RW CREDIT_UPDATE CREDIT_REQUEST;
        vsock::Header "VIRTIO_VSOCK_": TYPE_STREAM SHUTDOWN_RCV SHUTDOWN_SEND;
        vsock::Event "VIRTIO_VSOCK_EVENT_": TRANSPORT_RESET;
        gpu "VIRTIO_GPU_": MAX_SCANOUTS;
        gpu "1 << VIRTIO_GPU_F_": EDID;
        gpu "": MAX_EDID_LEN="sizeof((struct virtio_gpu_resp_edid){}.edid)";
        gpu::Config "VIRTIO_GPU_": EVENT_DISPLAY;
        gpu::Header "VIRTIO_GPU_FLAG_": FENCE;
        gpu::Header "VIRTIO_GPU_CMD_":
            GET_DISPLAY_INFO RESOURCE_CREATE_2D RESOURCE_UNREF SET_SCANOUT
            RESOURCE_FLUSH TRANSFER_TO_HOST_2D RESOURCE_ATTACH_BACKING
            RESOURCE_DETACH_BACKING GET_EDID UPDATE_CURSOR MOVE_CURSOR;
        gpu::Header "VIRTIO_GPU_RESP_":
            OK_NODATA OK_DISPLAY_INFO OK_EDID ERR_UNSPEC ERR_OUT_OF_MEMORY
            ERR_INVALID_SCANOUT_ID ERR_INVALID_RESOURCE_ID
            ERR_INVALID_PARAMETER;
        gpu::ResourceCreate2d "VIRTIO_GPU_FORMAT_":
            B8G8R8A8_UNORM B8G8R8X8_UNORM A8R8G8B8_UNORM X8R8G8B8_UNORM
            R8G8B8A8_UNORM X8B8G8R8_UNORM A8B8G8R8_UNORM R8G8B8X8_UNORM;

        mmio "VIRTIO_MMIO_":
            MAGIC_VALUE VERSION DEVICE_ID VENDOR_ID DEVICE_FEATURES DEVICE_FEATURES_SEL
            DRIVER_FEATURES DRIVER_FEATURES_SEL GUEST_PAGE_SIZE QUEUE_SEL QUEUE_NUM_MAX QUEUE_NUM
            QUEUE_ALIGN QUEUE_PFN QUEUE_READY QUEUE_NOTIFY INTERRUPT_STATUS INTERRUPT_ACK STATUS
            QUEUE_DESC_LOW QUEUE_DESC_HIGH QUEUE_DRIVER_LOW="QUEUE_AVAIL_LOW"
            QUEUE_DRIVER_HIGH="QUEUE_AVAIL_HIGH" QUEUE_DEVICE_LOW="QUEUE_USED_LOW"
            QUEUE_DEVICE_HIGH="QUEUE_USED_HIGH" SHM_SEL SHM_LEN_LOW SHM_LEN_HIGH SHM_BASE_LOW
            SHM_BASE_HIGH CONFIG_GENERATION CONFIG;

        pci "VIRTIO_MSI_": NO_VECTOR;
        CapabilityType "VIRTIO_PCI_CAP_": Common="COMMON_CFG" Notify="NOTIFY_CFG" Isr="ISR_CFG" Device="DEVICE_CFG";
        Command "PCI_COMMAND_": IO MEMORY BUS_MASTER="MASTER" INTX_DISABLE;
        header "PCI_":
            VENDOR_ID DEVICE_ID COMMAND STATUS REVISION_ID CLASS="CLASS_DEVICE"
            HEADER_TYPE BARS="BASE_ADDRESS_0" SUBSYSTEM_VENDOR_ID SUBSYSTEM_ID
            CAPABILITY_LIST INTERRUPT_LINE INTERRUPT_PIN SIZE="STD_HEADER_SIZEOF"
            STATUS_INTERRUPT STATUS_CAP_LIST
            ENDPOINT="HEADER_TYPE_NORMAL" BRIDGE="HEADER_TYPE_BRIDGE"
            MULTI_FUNCTION="HEADER_TYPE_MASK ^ 0xff" BAR_IO="BASE_ADDRESS_SPACE_IO"
            BAR_64="BASE_ADDRESS_MEM_TYPE_64";
        bridge "PCI_":
            PRIMARY_BUS IO_BASE MEMORY_BASE PREF_MEMORY_BASE
            PREF_BASE_UPPER32 PREF_LIMIT_UPPER32
            IO_BASE_UPPER16;
        bridge "-PCI_": IO_UNIT="IO_RANGE_MASK << 8" MEMORY_UNIT="MEMORY_RANGE_MASK << 16";
        capability "PCI_CAP_": ID="LIST_ID" NEXT="LIST_NEXT" VENDOR="ID_VNDR" MSIX="ID_MSIX";
        capability "VIRTIO_PCI_":
            LEN="CAP_LEN" CFG_TYPE="CAP_CFG_TYPE" BAR="CAP_BAR" OFFSET="CAP_OFFSET" LENGTH="CAP_LENGTH"
            NOTIFY_OFF_MULTIPLIER="NOTIFY_CAP_MULT" PCI_CFG="CAP_PCI_CFG";
        capability "":
            SIZE="sizeof(struct virtio_pci_cap)"
            PCI_CFG_DATA="offsetof(struct virtio_pci_cfg_cap, pci_cfg_data)";
        msix "PCI_MSIX_":
            CONTROL="FLAGS" TABLE PBA ENABLE="FLAGS_ENABLE" FUNCTION_MASK="FLAGS_MASKALL"
            TABLE_SIZE="FLAGS_QSIZE" ADDRESS_LOW="ENTRY_LOWER_ADDR" ADDRESS_HIGH="ENTRY_UPPER_ADDR"
            DATA="ENTRY_DATA" VECTOR_CONTROL="ENTRY_VECTOR_CTRL" ENTRY_SIZE MASKED="ENTRY_CTRL_MASKBIT";
        msix "PCI_CAP_MSIX_": SIZE="SIZEOF";
        common "VIRTIO_PCI_COMMON_":
            DEVICE_FEATURE_SELECT="DFSELECT" DEVICE_FEATURE="DF" DRIVER_FEATURE_SELECT="GFSELECT"
            DRIVER_FEATURE="GF" CONFIG_MSIX_VECTOR="MSIX" NUM_QUEUES="NUMQ" DEVICE_STATUS="STATUS"
            CONFIG_GENERATION="CFGGENERATION" QUEUE_SELECT="Q_SELECT" QUEUE_SIZE="Q_SIZE"
            QUEUE_MSIX_VECTOR="Q_MSIX" QUEUE_ENABLE="Q_ENABLE" QUEUE_NOTIFY_OFF="Q_NOFF"
            QUEUE_DESC="Q_DESCLO" QUEUE_DRIVER="Q_AVAILLO" QUEUE_DEVICE="Q_USEDLO"
            QUEUE_NOTIF_CONFIG_DATA="Q_NDATA" QUEUE_RESET="Q_RESET" MIN_SIZE="Q_USEDHI + 4"
            SIZE="Q_RESET + 2";
        legacy "VIRTIO_PCI_":
            DEVICE_FEATURES="HOST_FEATURES" DRIVER_FEATURES="GUEST_FEATURES" QUEUE_PFN
            QUEUE_SIZE="QUEUE_NUM" QUEUE_SELECT="QUEUE_SEL" QUEUE_NOTIFY DEVICE_STATUS="STATUS" ISR;
        legacy "VIRTIO_MSI_": CONFIG_MSIX_VECTOR="CONFIG_VECTOR" QUEUE_MSIX_VECTOR="QUEUE_VECTOR";
    }

    for code in 0..1024 {
        use input::{AbsoluteAxis, EventKind, Key, Led, Property, RelativeAxis};
        let names = [EventKind(code).name(), Key(code).name(), RelativeAxis(code).name(), AbsoluteAxis(code).name(), Led(code).name(), Property(code).name()];
        names.into_iter().flatten().for_each(|name| comparisons.equal(name, code, name));
    }
    for code in 0..=u8::MAX {
        let names = [("PCM_FMT", snd::Format(code).name()), ("CHMAP", snd::ChannelPosition(code).name())];
        for (prefix, name) in names {
            name.into_iter().for_each(|name| comparisons.equal(name, code, format!("VIRTIO_SND_{prefix}_{name}")));
        }
    }
    // The last two rates are newer than Linux 6.1.
    for (code, rate) in snd::RATES_HZ[..14].iter().enumerate() {
        comparisons.constant("snd::RATES_HZ", code, format!("VIRTIO_SND_PCM_RATE_{rate}"));
    }
    for msix in [false, true] {
        comparisons.equal("legacy::config", legacy::config_offset(msix), format!("VIRTIO_PCI_CONFIG_OFF({})", u8::from(msix)));
    }
    for (align, area) in RingFormat::Split.area_alignments().into_iter().zip(["DESC", "AVAIL", "USED"]) {
        comparisons.equal("an area's alignment", align, format!("VRING_{area}_ALIGN_SIZE"));
    }
    for size in (0..16).filter_map(|bit| QueueSize::new(1 << bit)) {
        let end = RingLayout::legacy(size, 4096).device + RingFormat::Split.area_lens(size)[2];
        comparisons.equal("the end of a legacy ring", end, format!("vring_size({size}, 4096)"));
    }
}

/// The constants that neither oracle defines.
pub const UNCHECKED: &[&str] = &[
    "QueueSize::MAX",
    "EventSuppress::DISABLED",
    "blk::SECTOR_SIZE",
    "net::VLAN_HLEN",
    "net::MAX_GSO_FRAME_LEN",
    "net::VQ_NOTF_COAL",
    "console::CONTROL_RECEIVEQ",
    "console::CONTROL_TRANSMITQ",
    "input::EVENTQ",
    "input::STATUSQ",
    "ninep::REQUESTQ",
    "fs::HIPRIO",
    "fs::FIRST_REQUESTQ",
    "balloon::INFLATEQ",
    "balloon::DEFLATEQ",
    "balloon::STATSQ",
    "balloon::REPORTING_VQ",
    "rtc::REQUESTQ",
    "rtc::ALARMQ",
    "vsock::STREAM",
    "vsock::NO_IMPLIED_STREAM",
    "vsock::RXQ",
    "vsock::TXQ",
    "vsock::EVENTQ",
    "Cid::HOST",
    "gpu::CONTROLQ",
    "gpu::CURSORQ",
    "gpu::CURSOR_SIZE",
    "mmio::MAGIC",
    "mmio::LEGACY",
    "mmio::MODERN",
    "mmio::QUEUE_RESET",
    "pci::VENDOR",
    "pci::TRANSITIONAL_ID",
    "pci::MODERN_ID",
    "pci::LAST_ID",
    "header::HOST_BRIDGE",
];
