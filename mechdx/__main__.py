from mechdx.cli import main

main()
