from foretell.cli.main import main

main()
