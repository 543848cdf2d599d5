from polars_calib.cli.commands import main

main()
