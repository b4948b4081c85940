//! What must hold between a text, its schedule and its CUDA. None of it needs NVRTC.

mod support;

use grouptile::{Call, DType, Epilogue, Kernel, Plan, Tensor, TileOrder};
use proptest::prelude::*;
use proptest::sample::select;
use support::programs::{program, seeded};

/// Every loop nest, with and without a band at each place where one may stand.
fn orders() -> Vec<String> {
    let nests = ["group col row", "group row col", "col group row", "col row group", "row group col", "row col group"];
    let mut orders = Vec::new();
    for nest in nests.map(|nest| nest.split(' ').collect::<Vec<_>>()) {
        orders.push(nest.join(", "));
        for at in 0..=nest.iter().position(|&level| level == "row").unwrap() {
            orders.extend(["band 2", "band auto"].map(|band| [&nest[..at], &[band], &nest[at..]].concat().join(", ")));
        }
    }
    orders
}

/// Any of the lines but `order`.
fn lines() -> impl Strategy<Value = String> {
    let choices: [&[&str]; 9] = [
        &["", "tile 32 x 128", "tile 100 x 128", "tile 128 x 128", "tile 64 x 256"],
        &["", "heights fixed", "heights fitted"],
        &["", "cluster 1", "cluster 2"],
        &["", "stages 3", "stages auto"],
        &["", "buffers 2"],
        &["", "mix on", "mix off"],
        &["", "claim static", "claim dynamic"],
        &["", "spare 5"],
        &["", "reduce atomic", "reduce slots"],
    ];
    choices.map(select).prop_map(|lines| lines.join("\n"))
}

fn call(kernel: Kernel, schedule: &str, sizes: &[usize], n: usize) -> Call<()> {
    let (swiglu, rows) = (Epilogue::built_in().remove(0), sizes.iter().sum());
    let operand = || Tensor::new((), DType::Bf16, &[rows, n]);
    let mut call = match kernel {
        Kernel::Dw1 | Kernel::Dw2 => Call::wgrad(operand(), operand(), Tensor::new((), DType::I32, &[sizes.len()])),
        _ => support::outline(&swiglu.for_kernel(kernel).unwrap(), sizes.len(), rows, n),
    };
    call.options.kernel = Some(kernel);
    call.options.schedule = Some(swiglu.parse_schedule(schedule).unwrap().into());
    call
}

fn cuda(text: &str, origin: &str) -> String {
    Plan::new(&support::outline(&Epilogue::parse_all(text, origin).unwrap()[0], 2, 8, 8)).unwrap().emit()
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn under_every_order_each_tile_comes_once(
        kernel in select(Kernel::ALL),
        lines in lines(),
        sizes in prop::collection::vec(prop_oneof![Just(0), 1..20usize, 20..700usize], 1..8),
        n in (1..400usize).prop_map(|cols| 2 * cols),
        sms in 8..140u32,
    ) {
        let ends: Vec<usize> = (1..=sizes.len()).map(|count| sizes[..count].iter().sum()).collect();
        for order in orders() {
            let call = call(kernel, &format!("{lines}\norder {order}"), &sizes, n);
            let mut tiles = TileOrder::new(&call, &ends, sms).unwrap().tiles;
            tiles.sort_by_key(|tile| (tile.group, tile.rows.start, tile.cols.start));
            // Sorted, they must lie edge to edge.
            let mut tiles = tiles.into_iter().peekable();
            for (group, (&size, &end)) in sizes.iter().zip(&ends).enumerate() {
                let (mut top, bottom) = if matches!(kernel, Kernel::Dw1 | Kernel::Dw2) { (0, n) } else { (end - size, end) };
                while top < bottom {
                    let (rows, mut left) = (top..tiles.peek().unwrap().rows.end, 0);
                    while left < n {
                        let tile = tiles.next().unwrap();
                        prop_assert_eq!((tile.group, &tile.rows, tile.cols.start), (group, &rows, left), "{}", order);
                        left = tile.cols.end;
                    }
                    prop_assert!(left == n && top < rows.end && rows.end <= bottom, "{order}");
                    top = rows.end;
                }
            }
            prop_assert_eq!(tiles.next(), None, "{}", order);
        }
    }

    #[test]
    fn the_planned_schedule_gives_the_same_kernel(kernel in select(Kernel::ALL), lines in lines(), order in prop::option::of(select(orders()))) {
        let asked = call(kernel, &format!("{lines}\n{}", order.map_or(String::new(), |order| format!("order {order}"))), &[5, 300], 512);
        let planned = TileOrder::new(&asked, &[5, 305], 132).unwrap();
        let pasted = call(kernel, &format!("schedule swiglu.{kernel} {{\n{}}}", planned.lines), &[5, 300], 512);
        prop_assert!(Plan::new(&pasted).unwrap().emit() == Plan::new(&asked).unwrap().emit());
        prop_assert_eq!(TileOrder::new(&pasted, &[5, 305], 132).unwrap(), planned);
    }

    #[test]
    fn layout_and_comments_do_not_reach_the_cuda(text in program()) {
        let commented = text.replace('(', "(\n").replace('\n', " # { naïve ( // \n\n");
        let respaced = format!("\u{feff}{}", text.replace(", ", "\t,").replace(" = ", "=").replace('\n', " ;\r\n"));
        let expected = cuda(&text, "a.gt");
        prop_assert!(cuda(&commented, "elsewhere/b.gt") == expected);
        prop_assert!(cuda(&respaced, "c.gt") == expected);
    }
}

#[test]
fn sizes_do_not_reach_the_cuda() {
    for epilogue in support::shipped() {
        // A kernel quantises only whole runs of 8 columns itself.
        let least = if epilogue.outputs().iter().any(|output| output.format.is_some()) { 16 } else { 2 };
        let [small, large] = [(1, 0, least), (64, 100_000, 4096)]
            .map(|(groups, rows, n)| Plan::new(&support::outline(&epilogue, groups, rows, n)).unwrap().emit());
        assert!(small == large, "{epilogue:?}");
    }
}

#[test]
fn the_cost_model_picks_the_cluster_by_the_width() {
    for (n, cluster) in [(128, 1), (256, 2), (384, 1), (640, 2), (1856, 2)] {
        let planned = TileOrder::new(&call(Kernel::Fc2, "backend hopper", &[300], n), &[300], 132).unwrap();
        assert!(planned.lines.contains(&format!("cluster {cluster}")), "{n}: {}", planned.lines);
    }
}

#[test]
fn a_tile_that_is_too_tall_is_told_what_holds_its_product() {
    let plan = |arch: &str, lines| {
        let mut call = call(Kernel::Fc2, lines, &[300], 512);
        call.options.arch = arch.parse().unwrap();
        Plan::new(&call).map(|plan| plan.emit()).map_err(|error| error.to_string())
    };
    assert!(plan("sm_90", "backend hopper; tile 224 x 128").unwrap_err().contains("does not fit in registers"));
    assert!(plan("sm_100", "backend blackwell; tile 256 x 128").unwrap().contains("MAX_ROWS = 192;"));
    assert_eq!(
        plan("sm_100", "backend blackwell; tile 272 x 128").unwrap_err(),
        "`tile 272 x 128` does not fit in tensor memory: each row takes a column, and a consumer has 256"
    );
}

#[test]
fn a_schedule_that_just_fills_shared_memory_fits_and_one_more_stage_does_not() {
    // A block of an H100 has 227 KiB. The stages take 192, the buffers 32, and barriers and hoisted values 3.
    for (tile, stages, stage_bytes) in [("128 x 128", 6, 32 << 10), ("128 x 256", 4, 48 << 10)] {
        let lines = |stages| format!("backend hopper; tile {tile}; stages {stages}; buffers 4");
        let plan = |stages| Plan::new(&call(Kernel::Fc2, &lines(stages), &[1], 8));
        let fitted = plan(stages).unwrap();
        assert_eq!(fitted.shared_bytes(), 227 << 10);
        assert!(fitted.emit().contains(&format!("PIPELINE_BYTES = {};", 192 << 10)));
        let refusal = plan(stages + 1).unwrap_err().to_string();
        assert!(refusal.contains(&format!("{} stages x {stage_bytes} bytes", stages + 1)), "{refusal}");
    }
}
