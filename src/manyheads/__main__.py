from manyheads.cli.app import main

main()
