"""Cases in which the package is known to be wrong. Delete an entry when its fault is mended."""

FAULTS = {
    "A cached load of a remote shard has the download's path in __url__": lambda case: (
        case.host != "local" and not case.options.get("streaming") and "media" not in case.options
    ),
    "With a join and no columns, `missing` also counts optional fields": lambda case: (
        case.side_rows and "missing" in case.options and "columns" not in case.options
    ),
    "A damaged shard has another count in its index than when it is read": lambda case: (
        case.damage != "none"
        and case.sidecars not in ("none", "counts")
        and "filters" in case.options
    ),
    "A cut in a member that is not fetched goes unnoticed": lambda case: (
        case.damage != "none"
        and case.sidecars not in ("none", "counts")
        and case.host != "local"
        and "columns" in case.options
    ),
}
