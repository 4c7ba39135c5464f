from subclass_lab.cli import main

main()
